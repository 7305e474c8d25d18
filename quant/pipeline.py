"""From a float model and samples to a checked int8 model."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from ..runtime.errors import DataError, choose
from ..runtime.files import StrPath, check_outputs
from ..runtime.formats.imported import Imported
from ..runtime.formats.load import import_model, model_files
from ..runtime.graph import Graph
from ..runtime.layers.products import SelfScaling
from ..runtime.net import Model, Net, as_graph
from .analysis import costs
from .analysis.check import Score, score_models
from .analysis.fp16 import as_on_phones
from .analysis.metrics import decibels
from .auto.selection import Converted, measure, plan_with, select
from .calibration.collect import Statistics, first_shapes
from .calibration.methods import METHODS, decide
from .data.samples import Data, Preprocess, Samples, open_samples
from .data.split import hold_back
from .fitting import settings
from .fitting.draft import Problem
from .fitting.technique import Technique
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
from .quantized import Quantized, output_files
from .record import Record
from .techniques import TECHNIQUES
from .techniques.mixed_precision import MixedPrecision

_FP16_SAMPLES = 4
# fp16 flips some roundings, which can move the score of a few samples by several dB. A greater
# loss, to a score that is no longer good, means overflow or underflow.
_FP16_RUIN_DB, _FP16_GOOD_DB = 10.0, 25.0


def quantize(
    model: Model | Imported,
    data: Data,
    preprocessing: Preprocess = None,
    *,
    output: StrPath | None = None,
    method: str = "auto",
    keep_float: Iterable[str] = (),
    keep_blobs: Iterable[str] = (),
    all_int8: bool = False,
    int8_share: float | None = None,
    threads: int | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
    scheduler: Any = None,
    without: Iterable[str] = (),
) -> Quantized:
    """Quantize `model` for stock ncnn, and write it if `output` names a .param.

    `keep_float` holds patterns of layer names or types. `keep_blobs` names inner blobs that keep
    their names and values. With `int8_share`, layers are left float until only that share of the
    multiply-adds is int8; by default, only while that pays.
    `without` switches off techniques by name.
    """
    method = choose("the method", method, METHODS)
    if int8_share is not None and (all_int8 or method != "auto" or not 0 <= int8_share <= 1):
        raise DataError("the int8 share is 0 to 1, for the method auto, and not with all-int8")
    techniques = _techniques([*_texts(without), *([MixedPrecision.name] if all_int8 else [])])
    source, source_files = _open(model)
    check_float(source.graph)
    samples = open_samples(data, source.graph, preprocessing, skip_bad=skip_bad, threads=threads)
    if output is not None:
        check_outputs(output_files(output), [*source_files, *samples.files])
    fitted, held_back = hold_back(samples.canonical())
    if method != "auto":
        fitted = samples.canonical()
    original, kept = with_unique_names(source.graph), _texts(keep_blobs)
    keep_float = _texts(keep_float)
    floats = matching_layers(original, keep_float)
    input_shapes = first_shapes(fitted)
    with _repeatable_blas():
        options = Options(scaled=source.scales, whole=floats, for_int8=True)
        graph = optimize(original, kept, input_shapes, options)
        # A type also names the layers that the optimizer gave that type.
        floats += [x.name for x in graph if x.has_int8_form and x.type_name in keep_float]
        problem = measure(graph, fitted, method, kept, threads, progress, scheduler)
        problem.int8_share = int8_share
        problem.settled = stored_decisions(original, graph, source.scales) | dict.fromkeys(
            floats, FloatLayer("kept float on request")
        )
        ranking = select(problem, method, techniques, held_back)
        chosen, fp16_check = _best_on_phones(problem, ranking, held_back)
    entry = ranking[chosen][0]
    scores = {name: score for name, (_, score) in ranking.items()}
    shapes = Net(entry.graph).shapes(input_shapes)
    record = Record(
        version=1,
        preprocessing=samples.preprocessing,
        method=method,
        chosen=chosen,
        fitted_samples=len(fitted),
        held_back_samples=len(held_back),
        output_sqnr_db=scores[chosen].blob_db,
        score_db={name: score.overall_db for name, score in scores.items()},
        fp16_check_db=fp16_check,
        int8_share=round(costs.int8_share(entry.graph, shapes), 4),
        int8_layers=len(entry.plan.int8_layers),
        float_bytes=sum(array.nbytes for x in original for array in x.weights.values()),
        bin_bytes=len(entry.files[1]),
        float_layers=entry.plan.float_reasons,
        added_layers=[
            x.name for x in entry.graph if x.weights and not graph.has_blob(x.outputs[0])
        ],
    )
    record = replace(record, notes=[*source.notes, *_notes(record, entry.graph, len(samples))])
    result = Quantized(entry.graph, entry.plan, record, held_back, *entry.files)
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
    samples = samples.canonical()
    fitted, held_back = hold_back(samples) if method == "auto" else (samples, samples)
    with _repeatable_blas():
        problem = measure(graph, fitted, method, (), threads, progress, scheduler)
        if method != "auto":
            return plan_with(problem, method)
        ranking = select(problem, method, [x for x in TECHNIQUES if x.fits_table], held_back)
    return next(iter(ranking.values()))[0].plan


def _techniques(without: Iterable[str]) -> list[Technique]:
    names = [technique.name for technique in TECHNIQUES]
    off = {choose("a technique", name, names) for name in without}
    return [technique for technique in TECHNIQUES if technique.name not in off]


def _repeatable_blas() -> threadpool_limits:
    """BLAS adds up in an order that depends on its thread count. Our threads each take a layer."""
    return threadpool_limits(1, "blas")


def _texts(values: Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _open(model: Model | Imported) -> tuple[Imported, list[Path]]:
    if isinstance(model, Imported):
        return model, []
    if isinstance(model, Graph | Net):
        return Imported(as_graph(model)), []
    return import_model(model), model_files(model)


def _best_on_phones(
    job: Problem, ranking: Mapping[str, tuple[Converted, Score]], held_back: Samples
) -> tuple[str, dict[str, float]]:
    """The best entry, unless fp16 ruins it and not another; and its scores in both forms."""

    def check(name: str) -> dict[str, float]:
        models = {"fp32": ranking[name][0].graph, "fp16": as_on_phones(ranking[name][0].graph)}
        few = held_back[:_FP16_SAMPLES]
        found = score_models(job.graph, models, job.scorer, few, [], job.threads)
        return {form: score.overall_db for form, score in found.items()}

    best, *others = ranking
    result = check(best)
    for name in others:
        if _fp16_ruins(result) and (other := check(name))["fp16"] > result["fp16"] + _FP16_RUIN_DB:
            best, result = name, other
    return best, result


def _fp16_ruins(check: Mapping[str, float]) -> bool:
    return check["fp16"] < min(check["fp32"] - _FP16_RUIN_DB, _FP16_GOOD_DB)


def _notes(record: Record, graph: Graph, sample_count: int) -> list[str]:
    notes = []
    if sample_count == 1:
        notes.append("The one sample served for fitting and for checking, so the check flatters.")
    if record.score_db[record.chosen] < decibels(1, settings.POOR):
        notes.append(
            "The error is large. Check the preprocessing and that the samples are like the real "
            "inputs, or allow more float layers with --int8-share."
        )
    if _fp16_ruins(record.fp16_check_db):
        notes.append(
            "This model's values do not fit in fp16. On ARM, set net.opt.use_fp16_storage, "
            "use_fp16_packed and use_fp16_arithmetic to false."
        )
    if types := sorted({x.type_name for x in graph if isinstance(x, SelfScaling) and x.is_int8}):
        options = " ".join(f"--keep-float {name}" for name in types)
        notes.append(f"Older ncnn builds cannot load int8 {', '.join(types)}. For them: {options}")
    return notes
