"""From a float model and samples to a checked model with its weights in blocks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from threadpoolctl import threadpool_limits

from ...runtime.compatibility.releases import BLOCKS_RELEASE, parse_release, tags_blocks
from ...runtime.compatibility.remedies import mend
from ...runtime.errors import DataError, choose
from ...runtime.files import StrPath
from ...runtime.formats import encode_ncnn, read_ncnn
from ...runtime.formats.load import model_files
from ...runtime.graph import Graph
from ...runtime.layers.arithmetic import Binary, BinaryOp
from ...runtime.layers.blocks import BITS, BLOCK_SIZES, BlockFormat, BlockMatrix, BlockQuantizable
from ...runtime.layers.joining import MemoryData
from ...runtime.layers.matrix import Gemm
from ...runtime.layers.recurrent import Embed
from ...runtime.net import Model, as_graph
from ...runtime.threads import thread_count
from ..analysis.metrics import decibels, energy
from ..data.samples import Data, Preprocess, Samples, open_samples
from ..data.split import hold_back
from ..data.subset import spread
from ..parallel.mapping import Progress, Sample
from ..plan.decisions import check_float, matching_layers, with_unique_names
from ..plan.plan import Plan
from ..quantized import Quantized, check_output
from ..recipe import Recipe, as_texts
from ..record import Record, provenance, sha256
from ..tasks.language import Language
from ..tasks.metrics import Counts, Metric
from ..tasks.probes import Probe
from ..tasks.task import TaskContext, TaskOptions
from .budget import allocate, measure_harm
from .layers import block_layers, check_any, converted, float_reasons
from .layerwise import fit_blocks, main_outputs, run_graph
from .methods import METHODS, Method, block_format, without_data

DEFAULT_BLOCK = 64
# A trial for the budget is fitted on this many samples, and the result is checked on this many.
_TRIAL_SAMPLES = 8
_CHECKED_SAMPLES = 8

Formats = dict[BlockQuantizable, BlockFormat]


@dataclass(frozen=True)
class BlockQuantized(Quantized):
    """Its plan is empty, as no table of ncnn2int8 describes blocks."""

    # Perplexity and the like on the held-back samples, for a language model.
    metrics: list[Metric]


def quantize_weights(
    model: Model,
    data: Data = None,
    preprocessing: Preprocess = None,
    *,
    output: StrPath | None = None,
    bits: int | None = None,
    block: int | None = None,
    max_size: float | None = None,
    method: str = "auto",
    keep_float: Iterable[str] = (),
    ncnn: str | int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> BlockQuantized:
    """Store the weights of Gemm and attention in `bits`, and write them if `output` is given.

    With `max_size`, the bytes that the .bin may take, each layer gets the bits and the block that
    pay best, and `bits` is the fewest.
    """
    method, tagged = choose("the method", method, METHODS), tags_blocks(ncnn)
    if bits is None and max_size is None:
        raise DataError("give the bits, or the size that the weights may take")
    usual = block_format(bits or min(BITS), block or DEFAULT_BLOCK)
    if data is None and (method in ("awq", "gptq") or max_size is not None):
        raise DataError(f"{'a size budget' if method == 'auto' else method} needs sample inputs")
    settings = without_data(METHODS[method]) if data is None else METHODS[method]
    source = as_graph(model)
    original = with_unique_names(source)
    check_float(original)
    samples = Samples([])
    if data is not None:
        samples = open_samples(data, source, preprocessing, threads=threads)
    sources = model_files(source.path) if source.path else []
    if output is not None:
        check_output(output, source.path, [*sources, *samples.files])
    patterns = as_texts(keep_float)
    kept = matching_layers(original, patterns)
    graph = mend(_prepared(original, kept), release=BLOCKS_RELEASE)
    formats = {layer: usual for layer in block_layers(graph) if layer.name not in kept}
    check_any(formats)
    fitting, held_back = hold_back(samples.canonical())
    with threadpool_limits(thread_count(threads), "blas"):
        if max_size is not None:
            choices = product(
                [x for x in BITS if x >= usual.bits], [block] if block else BLOCK_SIZES
            )
            allowed = [block_format(*choice) for choice in choices]
            formats = _within(max_size, graph, formats, allowed, settings, fitting, progress)
        fitted = fit_blocks(graph, formats, settings, _mixed(fitting), progress)
        files = encode_ncnn(converted(graph, fitted, tagged), fp16=True)
        del fitted
        written = read_ncnn(*files)
        sqnr, metrics = _check(original, written, held_back, progress)
    recipe = Recipe.of(
        model=model,
        data=data,
        weight_bits=bits,
        block=block,
        max_size=None if max_size is None else f"{max_size:.0f}",
        method=method,
        keep_float=patterns,
        ncnn=ncnn,
    )
    record = Record(
        version=1,
        preprocessing=samples.preprocessing,
        method=method,
        chosen=method,
        fitted_samples=len(fitting),
        held_back_samples=len(held_back),
        checked_samples=min(len(held_back), _CHECKED_SAMPLES),
        output_sqnr_db=sqnr,
        float_bytes=sum(array.nbytes for x in original for array in x.weights.values()),
        bin_bytes=len(files[1]),
        sha256={"param": sha256(files[0]), "bin": sha256(files[1])},
        oldest_release=parse_release(ncnn) if tagged else BLOCKS_RELEASE,
        float_layers=float_reasons(written, kept),
        metrics={metric.name: metric.value for metric in metrics},
        **provenance(sources, recipe),
    )
    result = BlockQuantized(
        written, Plan(original, {}, {}), record, held_back, *files, metrics, source=source.path
    )
    if output is not None:
        result.save(output)
    return result


def _mixed(samples: Samples) -> Samples:
    """In an order of which any beginning is a fair part, in case memory cuts it short."""
    return samples.subset(np.random.default_rng(0).permutation(len(samples)).tolist())


def _prepared(original: Graph, kept: Sequence[str]) -> Graph:
    """A copy with each Gemm's weights in rows, and with int8 embeddings."""
    graph = original.copy()
    for layer in graph:
        if layer.name in kept:
            continue
        if isinstance(layer, Gemm) and layer.constantB and not layer.transB:
            layer.weights["B"], layer.transB = np.ascontiguousarray(layer.weights["B"].T), 1
        elif isinstance(layer, Embed) and not layer.bias_term:
            _embed_in_int8(graph, layer)
    return graph


def _embed_in_int8(graph: Graph, layer: Embed) -> None:
    """Embed has no blocks, and one scale in all. A product after it gives each column its own."""
    table = layer.weights["weight"]
    peaks = np.maximum(table.max(axis=0), -table.min(axis=0))
    peaks = np.where(peaks > 0, peaks, np.float32(1))[None]
    level = layer.copy()
    level.weights["weight"] = table / peaks
    level.outputs = [graph.unused_name(f"{layer.name}_levels")]
    name = graph.unused_name(f"{layer.name}_peaks")
    graph.insert_before(layer, level.quantized(level.peak_scales()))
    graph.insert_before(layer, MemoryData(name, [], [name], {"data": peaks}, w=peaks.size, h=1))
    scaling = graph.unused_name(f"{layer.name}_scale")
    graph.replace(
        layer, BinaryOp(scaling, [*level.outputs, name], layer.outputs, op_type=Binary.MUL)
    )


def _within(
    max_size: float,
    graph: Graph,
    formats: Formats,
    allowed: list[BlockFormat],
    method: Method,
    samples: Samples,
    progress: Progress | None,
) -> Formats:
    allowed = sorted(allowed, key=lambda form: form.bits + 32 / form.block)
    least = _size(graph, dict.fromkeys(formats, allowed[0]), method)
    if not least <= max_size:
        raise DataError(
            f"the weights take at least {least / 1e6:.2f} MB at {allowed[0].bits} bits, "
            f"but {max_size / 1e6:.2f} MB are allowed"
        )
    if _size(graph, best := dict.fromkeys(formats, allowed[-1]), method) <= max_size:
        return best
    # A layer does less harm on the samples that it was fitted to.
    probe, *others = spread(len(samples), _TRIAL_SAMPLES + 1)
    trial = fit_blocks(graph, formats, method, samples.subset(others or [probe]), progress, "trial")
    harm = measure_harm(graph, trial, samples[probe], progress)
    return allocate(harm, next(iter(formats.values())), allowed, int(max_size) - least)


def _size(graph: Graph, formats: Formats, method: Method) -> int:
    """The bytes of the .bin, in the larger of ncnn's two layouts."""

    def blank(shape: tuple[int, ...], form: BlockFormat) -> BlockMatrix:
        packed, scales = np.zeros(form.packed_shape(shape), np.uint8), form.scale_shape(shape)
        factors = np.ones(shape[1]) if method.factor_steps else None
        return BlockMatrix(form, shape[1], packed, np.ones(scales, np.float32), factors)

    fitted = {x: [blank(m.shape, form) for m in x.matrices()] for x, form in formats.items()}
    return len(encode_ncnn(converted(graph, fitted, tagged=True), fp16=True)[1])


def _check(
    original: Graph, quantized: Graph, samples: Samples, progress: Progress | None
) -> tuple[dict[str, float], list[Metric]]:
    """Each output's ratio of signal to noise, and a language model's own figures."""
    samples = samples.subset(spread(len(samples), _CHECKED_SAMPLES))
    outputs = main_outputs(original)
    energies = {name: np.zeros(2) for name in outputs}
    task: Language | None = None
    counts: Counts = {}
    for position, inputs in enumerate(samples):
        expected, actual = (run_graph(graph, inputs, outputs) for graph in (original, quantized))
        for name in outputs:
            energies[name] += energy(expected[name]), energy(actual[name] - expected[name])
        context = TaskContext(original, samples, [Probe(0, inputs, expected)], TaskOptions())
        if task := task or (Language(context) if Language.suits(context) else None):
            found = task.observe(Sample(position, samples.name(position), inputs), expected, actual)
            counts = {key: counts.get(key, 0) + value for key, value in found.counts.items()}
        if progress:
            progress("checking", position + 1, len(samples))
    sqnr = {name: decibels(*pair.tolist()) for name, pair in energies.items() if samples}
    return sqnr, task.metrics(counts) if task else []
