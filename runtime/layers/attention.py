"""Attention: MultiHeadAttention, SDPA and RotaryEmbed."""

import math
from collections.abc import Sequence

import numpy as np

from ..layer import Array, Float, Int, Layer, PartialShape, Shape, Weight, register
from .blocks import BlockQuantizable
from .products import ROWS, WHOLE, Matrix, Operand, SelfScaling, product


class Attention(SelfScaling):
    """Inputs: query, key and value, then the mask, then the cached keys and values.

    With `kv_cache`, the keys and values so far are the second and third output.
    """

    input_count = (1, 6)
    output_count = (1, 3)
    # Key and value may be left out where they repeat the input before them.
    fewest_sources = 1

    attn_mask = Int(5)
    scale = Float(6)
    kv_cache = Int(7)

    @property
    def source_count(self) -> int:
        return len(self.inputs) - bool(self.attn_mask) - 2 * bool(self.kv_cache)

    def check(self) -> None:
        super().check()
        if not self.fewest_sources <= self.source_count <= 3:
            raise self.error(f"attn_mask and kv_cache do not fit its {len(self.inputs)} inputs")
        if len(self.outputs) != (3 if self.kv_cache else 1):
            raise self.error("it gives three outputs with kv_cache, and one without")

    @property
    def cache_inputs(self) -> list[str]:
        return self.inputs[-2:] if self.kv_cache else []

    def caches(self, inputs: Sequence[Array]) -> Sequence[Array | None]:
        return inputs[-2:] if self.kv_cache else (None, None)

    def attend(self, q: Array, k: Array, v: Array, inputs: Sequence[Array], scale: float) -> Array:
        """Each of `q`, `k` and `v` is (heads, tokens, features). Query heads may share keys."""
        heads, tokens, _ = q.shape
        queries = self.scaled(q.reshape(k.shape[0], -1, q.shape[2]), ROWS)
        scores = product(queries, self.scaled(k, WHOLE).transposed()).reshape(heads, tokens, -1)
        scores = scores if scale == 1 else scores * scale
        if self.attn_mask:
            scores = scores + np.broadcast_to(inputs[self.source_count], scores.shape)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares = shares / shares.sum(axis=-1, keepdims=True)
        shares = shares.reshape(v.shape[0], -1, shares.shape[2])
        return product(self.scaled(shares, ROWS), self.scaled(v, WHOLE)).reshape(heads, tokens, -1)


@register
class MultiHeadAttention(Attention, BlockQuantizable):
    """Weights: `q_weight`, `q_bias`, and the same for `k`, `v` and `out`."""

    input_rank = 2

    embed_dim = Int(0)
    num_heads = Int(1, 1)
    weight_data_size = Int(2)
    kdim = Int(3, follows="embed_dim")
    vdim = Int(4, follows="embed_dim")
    scale = Float(6, follows="usual_scale")

    @property
    def usual_scale(self) -> float:
        return 1 / math.sqrt(self.embed_dim // self.num_heads)

    @property
    def qdim(self) -> int:
        return self.weight_data_size // self.embed_dim

    def check(self) -> None:
        super().check()
        if min(self.embed_dim, self.num_heads, self.weight_data_size, self.kdim, self.vdim) < 1:
            raise self.error("its sizes and its head count must be positive")
        if self.embed_dim % self.num_heads or self.weight_data_size % self.embed_dim:
            raise self.error("embed_dim must divide into num_heads, and divide weight_data_size")

    def matrices(self) -> list[Matrix]:
        return [
            Matrix("q_weight", (self.embed_dim, self.qdim), ROWS),
            Matrix("k_weight", (self.embed_dim, self.kdim), ROWS),
            Matrix("v_weight", (self.embed_dim, self.vdim), ROWS),
            Matrix("out_weight", (self.qdim, self.embed_dim), WHOLE),
        ]

    def weight_layout(self) -> list[Weight]:
        layout = []
        for matrix in self.matrices():
            layout += [self.matrix_layout(matrix), Weight(_bias_name(matrix), matrix.shape[:1])]
        return layout + self.scale_layout()

    def _tokens(self, x: Array, axes: Shape) -> Operand:
        if math.prod(x.shape[:-2]) != 1:
            raise self.error(f"it takes (tokens, features), but an input is {x.shape}")
        return self.scaled(x.reshape(-1, x.shape[-1]), axes)

    def _project(self, tokens: Operand, matrix: Matrix) -> Array:
        if self.is_blocked:
            y = self.block_product(tokens.values, matrix)
        else:
            y = product(tokens, self.stored(matrix).transposed())
        return y + self.weights[_bias_name(matrix)]

    def _heads(self, tokens: Operand, matrix: Matrix, cached: Array | None = None) -> Array:
        """The projection as (heads, tokens, features), after the `cached` tokens."""
        if cached is not None and cached.size and self.source_count > 1:
            # Cross-attention: the other sequence does not grow.
            return cached
        y = self._project(tokens, matrix)
        return _after(cached, y.reshape(y.shape[0], self.num_heads, -1).swapaxes(0, 1))

    def source(self, index: int) -> int:
        """Which input is the query (0), the key (1) or the value (2)."""
        return min(index, self.source_count - 1)

    def mix(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """What the last projection reads, and the keys and values."""
        # Whichever side ncnn's Gemm has on the left gets a scale per row: here, the weights.
        sources = [self._tokens(x, WHOLE) for x in inputs[: self.source_count]]
        query, key, value = (sources[self.source(index)] for index in range(3))
        for_query, for_key, for_value, _ = self.matrices()
        cached_keys, cached_values = self.caches(inputs)
        k, v = self._heads(key, for_key, cached_keys), self._heads(value, for_value, cached_values)
        mixed = self.attend(self._heads(query, for_query) * self.scale, k, v, inputs, 1)
        return [mixed.swapaxes(0, 1).reshape(-1, self.embed_dim), k, v]

    def forward(self, *inputs: Array) -> Sequence[Array]:
        mixed, k, v = self.mix(inputs)
        y = self._project(self._tokens(mixed, ROWS), self.matrices()[-1])
        return [y, k, v] if self.kv_cache else [y]

    def partial_shape(self, inputs: Sequence[PartialShape]) -> PartialShape:
        return () if self.kv_cache else (None, self.qdim)

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        queries, keys = output[0], math.prod(inputs[min(1, self.source_count - 1)][:-1])
        cached = inputs[-1][-2] if self.kv_cache and len(inputs[-1]) > 1 else 0
        # Cross-attention projects its keys only until they are cached.
        keys = 0 if cached and self.source(1) else keys
        projections = 2 * queries * self.qdim + keys * (self.kdim + self.vdim)
        return (projections + 2 * queries * (keys + cached)) * self.embed_dim


def _bias_name(matrix: Matrix) -> str:
    return matrix.name.replace("weight", "bias")


def _with_heads(x: Array) -> Array:
    return np.expand_dims(x, 0) if x.ndim == 2 else x


def _after(cached: Array | None, x: Array) -> Array:
    if cached is None or not cached.size:
        return x
    return np.concatenate([_with_heads(cached), x], axis=1)


@register
class SDPA(Attention):
    """Scaled dot-product attention. A `scale` of 0 means 1 / sqrt(features)."""

    fewest_sources = 3

    def forward(self, *inputs: Array) -> Sequence[Array]:
        q, k, v = map(_with_heads, inputs[:3])
        k, v = map(_after, self.caches(inputs), (k, v))
        if (q.ndim, k.ndim, v.ndim) != (3, 3, 3) or q.shape[0] % k.shape[0]:
            raise self.error(f"its queries {q.shape} do not fit its keys {k.shape}")
        y = self.attend(q, k, v, inputs, self.scale or 1 / math.sqrt(q.shape[2]))
        return [y, k, v] if self.kv_cache else [y]

    def multiply_adds(self, inputs: Sequence[Shape], output: Shape) -> int:
        keys = inputs[1][-2] + (inputs[-1][-2] if self.kv_cache and len(inputs[-1]) > 1 else 0)
        return (math.prod(inputs[0]) + math.prod(output)) * keys


@register
class RotaryEmbed(Layer):
    """Inputs: (heads, tokens, features), and the cosines and sines of each token's angles."""

    input_count = (3, 3)
    traced = True

    interleaved = Int(0)

    def forward(self, *inputs: Array) -> Array:
        x = inputs[0]
        tokens, half = x.shape[-2], x.shape[-1] // 2
        cos, sin = (table.reshape(table.shape[-2:])[:tokens] for table in inputs[1:])
        if self.interleaved:
            first, second = x[..., ::2], x[..., 1::2]
        else:
            first, second = x[..., :half], x[..., half:]
        # Tables as wide as the input have angles of their own for its second half.
        own = not self.interleaved and cos.shape[1] == x.shape[-1]
        low, high = slice(half), slice(half, None) if own else slice(half)
        turned = [
            first * cos[:, low] - second * sin[:, low],
            first * sin[:, high] + second * cos[:, high],
        ]
        if self.interleaved:
            turned = [np.expand_dims(part, -1) for part in turned]
        return np.concatenate(turned, axis=-1).reshape(x.shape)
