"""`quantize` and `calibrate`, from top to bottom."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from ..runtime.compatibility.releases import asked_release, parse_release
from ..runtime.compatibility.remedies import check_release
from ..runtime.errors import DataError, NcnnqError, choose
from ..runtime.execution.remembering import RememberingNet
from ..runtime.files import StrPath
from ..runtime.formats.imported import Imported
from ..runtime.formats.load import import_model, model_files
from ..runtime.graph import Graph
from ..runtime.net import Model, Net, as_graph
from .analysis.feedback import with_state_parts
from .auto.problem import measure, pose
from .auto.search import Search
from .auto.selection import Selection, Verified, plan_by, refuse_if_useless, select, verify
from .calibration.collect import Statistics
from .calibration.methods import METHODS, decide
from .comparison.judge import Judge
from .data.samples import Data, Preprocess, Samples, open_samples
from .data.split import Split, split_samples
from .data.streams import without_states
from .data.subset import MOST_SAMPLES
from .fitting.draft import Problem
from .fitting.technique import Technique
from .latency import TARGETS
from .optimize import Options as OptimizerOptions
from .optimize import optimize
from .parallel.mapping import Progress
from .plan.decisions import (
    Decision,
    FloatLayer,
    check_float,
    matching_layers,
    plannable_layers,
    with_unique_names,
)
from .plan.imported_scales import stored_decisions
from .plan.plan import Plan, make_plan
from .quantized import Quantized, check_output, describe
from .recipe import Options, Recipe
from .record import Record
from .requirements import meet
from .techniques import TECHNIQUES, techniques_without
from .verification.check import Checker
from .verification.float_model import blind_layers, check_float_model


def quantize(
    model: Model | Imported,
    data: Data,
    preprocessing: Preprocess = None,
    *,
    output: StrPath | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    scheduler: Any = None,
    **keywords: Any,
) -> Quantized:
    """Quantize `model` for stock ncnn, and write it to `output`: a .param or a YOLO's folder.

    The other keywords, such as `method`, `keep_float` or `require`, are the fields of `Options`.
    """
    options = _checked(Options(**keywords))
    method, kept, release = options.method, list(options.keep_blobs), asked_release(options.ncnn)

    # Load
    source = _open(model, release)
    original, source_files = with_unique_names(source.graph), _files(source.graph)
    check_float(original)
    samples = _open_samples(data, source.graph, preprocessing, options, threads)
    kept += samples.carry.values()
    if output is not None:
        check_output(output, source.graph.path, [*source_files, *samples.files])
    floats = matching_layers(original, options.keep_float, source.source_types)
    split = split_samples(samples, method == "auto", threads, strict=bool(options.require))
    reference = RememberingNet(Net(original, threads=1))
    new_judge = partial(Judge, original, reference, samples, split.held_back, options, threads)
    # What the user says of the task is checked before the long work.
    if judge := new_judge() if options.speaks_of_task else None:
        judge.check_limits(options.require)

    with _repeatable_blas():
        # Optimize
        graph = optimize(original, kept, split.input_shapes, _optimizing(source, floats, options))
        # A type also names the layers that the optimizer gave that type.
        floats += [x.name for x in graph if x.has_int8_form and x.type_name in options.keep_float]

        # Measure
        problem = pose(graph, split.fitted, kept, threads, progress, original)
        check_release(graph, release, problem.shapes)
        problem.int8_share, problem.release = options.int8_share, release
        problem.target = TARGETS[options.target]
        problem.settled = _settled(original, graph, source, floats, split)
        problem = measure(problem, method, _techniques(options), scheduler)
        notes = [*source.notes, *samples.notes, *split.notes]
        blobs, histograms = problem.scorer.blobs, problem.statistics.histograms
        notes += check_float_model(
            reference, blobs, split.few, histograms, split.has_varied_pictures, threads
        )

        # Decide, rewrite and verify
        outputs = without_states(dict.fromkeys([*graph.result_names, *kept]), samples.carry)
        outputs = [blob for blob in outputs if blob in problem.shapes]
        checker = Checker(original, problem.scorer, outputs, threads, progress, reference)
        selection = _select(problem, options, checker, judge, split)
        verified = selection.verified
        notes += refuse_if_useless(verified, options.is_forced)

        # Describe
        recipe = Recipe.of(model=model, data=data, **vars(options))
        record = describe(original, source_files, samples, split, recipe, selection, notes)
        # Outputs that no task can read are no reason to lose the model.
        with suppress(NcnnqError):
            record = _graded(record, judge or new_judge(), verified, split)

    # Write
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
            problem = pose(graph, samples.canonical(), (), threads, progress)
            return plan_by(measure(problem, method, scheduler=scheduler), method)
        split = split_samples(samples, holds_back=True, threads=threads)
        techniques = [technique for technique in TECHNIQUES if technique.fits_table]
        problem = pose(graph, split.fitted, (), threads, progress)
        problem = measure(problem, method, techniques, scheduler)
        checker = Checker(graph, problem.scorer, [], threads, progress)
        return select(problem, techniques, checker, split.checked).verified.plan


def _repeatable_blas() -> threadpool_limits:
    """BLAS adds up in an order that depends on its thread count. Our threads each take a layer."""
    return threadpool_limits(1, "blas")


def _checked(options: Options) -> Options:
    """With each name in its own spelling."""
    method, share = choose("the method", options.method, METHODS), options.int8_share
    if share is not None and (options.all_int8 or method != "auto" or not 0 <= share <= 1):
        raise DataError("the int8 share is 0 to 1, for the method auto, and not with all-int8")
    if options.require and method != "auto":
        raise DataError(f"a requirement needs the method auto: {method} gives only one model")
    techniques_without(options.without)
    return replace(options, method=method, target=choose("the target", options.target, TARGETS))


def _open_samples(
    data: Data, graph: Graph, preprocessing: Preprocess, options: Options, threads: int | None
) -> Samples:
    # Labels may go by position, so the subset has to remember the set that it is from.
    most = MOST_SAMPLES if options.labels is None else None
    samples = open_samples(
        data,
        graph,
        preprocessing,
        skip_bad=options.skip_bad,
        threads=threads,
        most=most,
        carry=options.carry,
    )
    return samples if samples.carry else samples.varied(MOST_SAMPLES, threads)


def _optimizing(source: Imported, floats: list[str], options: Options) -> OptimizerOptions:
    return OptimizerOptions(
        scaled=source.scales, whole=floats, for_int8=True, release=parse_release(options.ncnn)
    )


def _settled(
    original: Graph, graph: Graph, source: Imported, floats: list[str], split: Split
) -> dict[str, Decision]:
    """The decisions that no method may change."""
    return {
        **{
            name: FloatLayer(f"its input {blob} was always zero; if it is a state, use --carry")
            for name, blob in blind_layers(graph, split.few).items()
        },
        **stored_decisions(original, graph, source.scales),
        **dict.fromkeys(floats, FloatLayer("kept float on request")),
    }


def _techniques(options: Options) -> Sequence[Technique]:
    unwanted = ["mixed-precision"] if options.all_int8 else []
    return techniques_without([*options.without, *unwanted])


def _select(
    problem: Problem, options: Options, checker: Checker, judge: Judge | None, split: Split
) -> Selection:
    if (method := options.method) != "auto":
        verified = verify(method, plan_by(problem, method), checker, split.checked)
        return Selection(verified, {method: verified.score.overall_db}, [])
    problem.scorer = with_state_parts(problem.scorer, problem.graph, problem.shapes, split.checked)
    techniques = _techniques(options)
    if judge and options.require:
        return meet(options.require, Search(problem, techniques), judge, checker, split)
    return select(problem, techniques, checker, split.checked)


def _graded(record: Record, judge: Judge, verified: Verified, split: Split) -> Record:
    figures = judge.score(verified.graph, verified.net, split.held_back)
    verdict = judge.task.verdict(figures)
    # Rounded, since our float results differ in their last bits between CPUs.
    metrics = {name: x.value and round(float(x.value), 5) for name, x in figures.items()}
    return replace(record, grade=verdict.grade, verdict=verdict.reason, metrics=metrics)


def _open(model: Model | Imported, release: int | None) -> Imported:
    if isinstance(model, Imported):
        return model
    if isinstance(model, Graph | Net):
        return Imported(as_graph(model))
    return import_model(model, release=parse_release(release))


def _files(graph: Graph) -> list[Path]:
    return model_files(graph.path) if graph.path else []
