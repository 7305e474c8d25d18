"""`compare`, from its arguments to its result."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...runtime.errors import choose
from ...runtime.files import StrPath
from ...runtime.layer import Array
from ...runtime.net import Model, Net
from ...runtime.threads import thread_count
from ..analysis.costs import int8_share
from ..analysis.errors import finite
from ..data.samples import Data, Preprocess, Samples, open_samples
from ..data.streams import Carry
from ..parallel.cluster import workers
from ..parallel.mapping import Progress, Sample, map_merge, map_samples
from ..record import saved_preprocessing
from ..reports.findings import Findings, ModelFacts, check_limits
from ..reports.summary import summarize
from ..tasks import choose_task
from ..tasks.metrics import Notice, Verdict
from ..tasks.probes import by_detail, run_probes
from ..tasks.task import CONFIDENCE, Labels, Panel, Task, TaskContext, TaskOptions
from .checks import InputObserver, model_notices
from .evaluation import ENGINES, Runner, ScoringJob, Totals, figures_of
from .pair import LoadedModel, Pair
from .speed import measure_speed


class Comparison(Findings):
    """`print` gives the summary, `to_json` all figures, and `to_html` the report."""

    def to_html(self) -> str:
        # Matplotlib is slow to import.
        from ..reports.page import render_page

        return render_page(self)

    def __str__(self) -> str:
        return summarize(self)


def compare(
    float_model: Model | LoadedModel,
    int8_model: Model | LoadedModel,
    data: Data,
    preprocessing: Preprocess = None,
    *,
    task: str = "auto",
    labels: Labels = None,
    names: StrPath | Sequence[str] | None = None,
    decoder: Any = None,
    anchors: Sequence[float] | None = None,
    confidence: float = CONFIDENCE,
    carry: Carry | None = None,
    layers: bool = False,
    engine: str = "ncnnq",
    timed: bool = False,
    fail_under: Mapping[str, float] | None = None,
    threads: int | None = None,
    scheduler: Any = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
    titles: tuple[StrPath, StrPath] | None = None,
) -> Comparison:
    """Run both models on `data`, and measure what the int8 one loses.

    Without `labels`, the float model is the reference. With `layers`, each int8 layer is measured
    too. `preprocessing` defaults to what `quantize` saved beside the int8 model. `titles` names
    the two models in the result, in place of their paths. With `carry`, each model streams with
    its own states. With `timed`, both are timed briefly in stock ncnn, on one thread unless
    `threads` is given.
    """
    engine = choose("the engine", engine, ENGINES)
    timed_threads, threads = threads, thread_count(threads)
    options = TaskOptions(task, names, decoder, anchors, confidence)
    original, quantized = LoadedModel.of(float_model), LoadedModel.of(int8_model)
    pair = Pair.of(original, quantized)
    if preprocessing is None:
        preprocessing = saved_for(pair, quantized)
    samples = open_samples(
        data,
        pair.float_graph,
        preprocessing,
        skip_bad=skip_bad,
        threads=threads,
        split="val",
        carry=carry,
    )
    pair = pair.streaming(samples.carry)
    if samples.carry:
        # Each step waits for the one before it.
        threads, scheduler = 1, None
    # Stock ncnn crashes on a wrong shape, so some samples go through this runtime anyway.
    trial = Runner(pair, "ncnnq")
    order = by_detail(samples)
    first, *_ = probes = run_probes(samples, order, trial.float_outputs)
    chosen = choose_task(TaskContext(pair.float_graph, samples, probes, options, labels))
    observer = InputObserver(pair.int8_graph, order)
    # This also compiles the int8 model, which must not count as its time.
    (totals,) = map_samples(ScoringJob(trial, chosen, observer).score, samples[:1], 1)
    check_limits(fail_under or {}, figures_of(chosen, totals, pair))
    runner = trial if engine == "ncnnq" else Runner(pair, engine)
    job = ScoringJob(
        runner, chosen, observer, frozenset(filter(samples.follows, range(len(samples))))
    )
    with workers(scheduler, threads) as (executor, count):
        totals = map_merge(
            job.score_chunk, Totals.merge, samples, count, progress, "comparing", executor=executor
        )
    analysis = None
    if layers:
        from .layers.blame import analyse_layers

        analysis = analyse_layers(pair, samples.subset(order), threads, progress)
    figures = figures_of(chosen, totals, pair)
    verdict = chosen.verdict({figure.name: figure for figure in figures})
    warnings = [
        *observer.notices(totals.counts),
        *model_notices(pair.int8_graph, analysis),
        *chosen.notices(totals.counts),
    ]
    if broken := totals.counts["non_finite"]:
        message = f"int8 model gives NaN or infinity on {broken} of the samples."
        warnings.append(Notice("non-finite", f"the {message} Those values are counted as 0."))
        verdict = Verdict("poor", f"The {message}")
    times = 1e3 * np.median(totals.counts["seconds"], axis=0)
    titles = titles or (original.path or "float model", quantized.path or "int8 model")
    graphs = pair.float_graph, pair.int8_graph
    inputs = first.inputs, pair.int8_inputs(first.inputs)
    return Comparison(
        verdict=verdict,
        warnings=warnings,
        task=chosen.name,
        task_details=chosen.details,
        engine=engine,
        samples=len(samples),
        preprocessing=samples.preprocessing,
        float_model=_facts(titles[0], original, inputs[0], times[0]),
        int8_model=_facts(titles[1], quantized, inputs[1], times[1]),
        figures=figures,
        outputs=totals.outputs(pair.measured),
        worst=[example for _, example in totals.worst],
        analysis=analysis,
        draw=partial(_draw, trial if samples.carry else runner, chosen, samples),
        speed=measure_speed(graphs, inputs, timed_threads) if timed else None,
        limits=dict(fail_under or {}),
    )


def saved_for(pair: Pair, quantized: LoadedModel) -> dict[str, Any]:
    """The preprocessing that `quantize` saved, by the float model's input names."""
    saved = saved_preprocessing(quantized.path) if quantized.path else {}
    inputs = {name: pair.int8_names[name] for name in pair.float_graph.input_names}
    return {name: saved[theirs] for name, theirs in inputs.items() if theirs in saved}


def _facts(
    title: StrPath, model: LoadedModel, inputs: Mapping[str, Array], time: float
) -> ModelFacts:
    graph = model.graph
    count = sum(x.is_quantized for x in graph)
    share = min(count, 1.0)
    if 0 < count < sum(x.has_int8_form for x in graph):
        share = int8_share(graph, Net(graph).shapes({k: v.shape for k, v in inputs.items()}))
    return ModelFacts(str(title), model.size, float(time), count, share)


def _draw(runner: Runner, task: Task, samples: Samples, position: int) -> list[Panel]:
    sample = Sample(position, samples.name(position), samples[position])
    expected, actual = runner.run_float(sample.inputs), runner.run_int8(sample.inputs)
    return task.draw(sample, expected, {name: finite(array) for name, array in actual.items()})
