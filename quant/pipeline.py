"""`quantize` and `calibrate`, from top to bottom."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from ..runtime.compatibility.releases import asked_release, parse_release
from ..runtime.compatibility.remedies import check_release
from ..runtime.errors import DataError, choose
from ..runtime.files import StrPath
from ..runtime.formats.imported import Imported
from ..runtime.formats.load import import_model, model_files
from ..runtime.graph import Graph
from ..runtime.net import Model, Net, as_graph
from .analysis.feedback import with_state_parts
from .auto.problem import measure
from .auto.selection import plan_by, refuse_if_useless, select, verify
from .calibration.collect import Statistics
from .calibration.methods import METHODS, decide
from .data.samples import Data, Preprocess, open_samples
from .data.split import split_samples
from .data.streams import Carry, without_states
from .data.subset import MOST_SAMPLES
from .latency import DEFAULT_TARGET, TARGETS
from .optimize import Options, optimize
from .parallel.mapping import Progress
from .plan.decisions import (
    FloatLayer,
    check_float,
    matching_layers,
    plannable_layers,
    with_unique_names,
)
from .plan.imported_scales import stored_decisions
from .plan.plan import Plan, make_plan
from .quantized import Quantized, check_output, describe
from .techniques import TECHNIQUES, techniques_without
from .verification.check import Checker
from .verification.float_model import blind_layers, check_float_model


def quantize(
    model: Model | Imported,
    data: Data,
    preprocessing: Preprocess = None,
    *,
    output: StrPath | None = None,
    method: str = "auto",
    target: str = DEFAULT_TARGET,
    ncnn: int | str | None = None,
    keep_float: Iterable[str] = (),
    keep_blobs: Iterable[str] = (),
    carry: Carry | None = None,
    all_int8: bool = False,
    int8_share: float | None = None,
    threads: int | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
    scheduler: Any = None,
    without: Iterable[str] = (),
) -> Quantized:
    """Quantize `model` for stock ncnn, and write it to `output`: a .param or a YOLO's folder.

    `ncnn` is the release to write for. `keep_float` holds patterns of layer names or types.
    `keep_blobs` names inner blobs that keep their names and values. With `int8_share`, layers are
    left float until only that share of the multiply-adds is int8; by default, only while that
    pays. `without` switches off techniques by name. `carry` maps each state of a streaming model
    to the output that it takes.
    """
    method, kept = choose("the method", method, METHODS), _texts(keep_blobs)
    if int8_share is not None and (all_int8 or method != "auto" or not 0 <= int8_share <= 1):
        raise DataError("the int8 share is 0 to 1, for the method auto, and not with all-int8")
    techniques = techniques_without([*_texts(without), *(["mixed-precision"] if all_int8 else [])])
    release = asked_release(ncnn)

    # Load
    source = _open(model, release)
    original, source_files = with_unique_names(source.graph), _files(source.graph)
    check_float(original)
    samples = open_samples(
        data,
        source.graph,
        preprocessing,
        skip_bad=skip_bad,
        threads=threads,
        most=MOST_SAMPLES,
        carry=carry,
    )
    kept += samples.carry.values()
    if output is not None:
        check_output(output, source.graph.path, [*source_files, *samples.files])
    patterns = _texts(keep_float)
    floats = matching_layers(original, patterns, source.source_types)
    split = split_samples(samples, holds_back=method == "auto", threads=threads)

    with _repeatable_blas():
        # Optimize
        options = Options(
            scaled=source.scales, whole=floats, for_int8=True, release=parse_release(ncnn)
        )
        graph = optimize(original, kept, split.input_shapes, options)
        # A type also names the layers that the optimizer gave that type.
        floats += [x.name for x in graph if x.has_int8_form and x.type_name in patterns]

        # Measure
        problem = measure(graph, split.fitted, method, kept, threads, progress, scheduler, original)
        check_release(graph, release, problem.shapes)
        notes = [*source.notes, *samples.notes, *split.notes]
        blobs, histograms = problem.scorer.blobs, problem.statistics.histograms
        notes += check_float_model(graph, blobs, split.few, histograms, split.has_varied_pictures)

        # Decide, rewrite and verify
        problem.int8_share, problem.release = int8_share, release
        problem.target = TARGETS[choose("the target", target, TARGETS)]
        problem.settled = {
            **{
                name: FloatLayer(f"its input {blob} was always zero; if it is a state, use --carry")
                for name, blob in blind_layers(graph, split.few).items()
            },
            **stored_decisions(original, graph, source.scales),
            **dict.fromkeys(floats, FloatLayer("kept float on request")),
        }
        outputs = without_states(dict.fromkeys([*graph.result_names, *kept]), samples.carry)
        outputs = [blob for blob in outputs if blob in problem.shapes]
        checker = Checker(original, problem.scorer, outputs, threads, progress)
        if method == "auto":
            problem.scorer = with_state_parts(problem.scorer, graph, problem.shapes, split.checked)
            verified, scores = select(problem, techniques, checker, split.checked)
        else:
            verified = verify(method, plan_by(problem, method), checker, split.checked)
            scores = {method: verified.score.overall_db}
        notes += refuse_if_useless(verified, method != "auto" or all_int8 or int8_share is not None)

    # Write
    record = describe(original, source_files, samples, split, method, verified, scores, notes)
    path = source.graph.path
    result = Quantized(
        verified.graph, verified.plan, record, split.held_back, *verified.files, source=path
    )
    if output is not None:
        result.save(output)
    return result


def calibrate(
    model: Model,
    data: Data = None,
    preprocessing: Preprocess = None,
    *,
    method: str = "auto",
    threads: int | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
    scheduler: Any = None,
) -> Plan:
    """A plan for `model` as it is, with only what a table can hold.

    Without `data`, only the layers that need none are planned. With a `scheduler`, a Dask address
    or client, its workers run the samples.
    """
    method, graph = choose("the method", method, METHODS), as_graph(model)
    plannable_layers(graph)
    if data is None:
        return make_plan(graph, decide(graph, Statistics({}, {}, []), "kl"))
    samples = open_samples(data, graph, preprocessing, skip_bad=skip_bad, threads=threads)
    with _repeatable_blas():
        if method != "auto":
            problem = measure(graph, samples.canonical(), method, (), threads, progress, scheduler)
            return plan_by(problem, method)
        split = split_samples(samples, holds_back=True, threads=threads)
        problem = measure(graph, split.fitted, method, (), threads, progress, scheduler)
        checker = Checker(graph, problem.scorer, [], threads, progress)
        techniques = [technique for technique in TECHNIQUES if technique.fits_table]
        return select(problem, techniques, checker, split.checked)[0].plan


def _repeatable_blas() -> threadpool_limits:
    """BLAS adds up in an order that depends on its thread count. Our threads each take a layer."""
    return threadpool_limits(1, "blas")


def _texts(values: Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _open(model: Model | Imported, release: int | None) -> Imported:
    if isinstance(model, Imported):
        return model
    if isinstance(model, Graph | Net):
        return Imported(as_graph(model))
    return import_model(model, release=parse_release(release))


def _files(graph: Graph) -> list[Path]:
    return model_files(graph.path) if graph.path else []
