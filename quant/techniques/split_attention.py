"""Attention with int8 projections round a float core.

ncnn's int8 MultiHeadAttention gives all tokens one scale, and rounds the softmax to 7 bits.
"""

from dataclasses import replace

from ...runtime.compatibility.releases import SDPA_RELEASE
from ...runtime.layer import Layer
from ...runtime.layers.attention import MultiHeadAttention
from ..fitting.draft import Candidate, Draft
from ..fitting.technique import Technique
from ..fitting.token_layer import TokenLayer
from ..optimize.attention import split_attention
from ..plan.decisions import Decision, FloatLayer


class SplitAttention(Technique):
    name = "split-attention"

    def candidate(self, draft: Draft, layer: Layer) -> Candidate | None:
        if not (isinstance(layer, MultiHeadAttention) and layer in draft.tokens):
            return None
        if layer.kv_cache:
            return None
        # One smoothing serves the three projections.
        whole = draft.adapted(layer)
        assert isinstance(whole.layer, MultiHeadAttention)
        sdpa = (draft.problem.release or 0) >= SDPA_RELEASE
        projections, core, last = split_attention(whole.layer, whole.new_name, sdpa)
        before = list(whole.before)
        others: dict[str, Decision] = {
            x.name: FloatLayer("it is the float core of an attention layer")
            for x in core
            if x.has_int8_form
        }
        *sources, mixed = (whole.seen[matrix.name] for matrix in layer.matrices())
        for gemm, rows in zip(projections, sources, strict=True):
            part = draft.fit_tokens(TokenLayer(gemm, {"B": rows}, whole.new_name))
            before += [part.layer, *part.after]
            others[gemm.name] = part.decision
        result = draft.fit_tokens(TokenLayer(last, {"B": mixed}, whole.new_name))
        return replace(result, before=(*before, *core), others=others)
