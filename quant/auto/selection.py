"""Each method's model, and the contest on held-back samples that `auto` has to win."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from ...runtime.formats.ncnn import encode_ncnn, read_ncnn
from ...runtime.graph import Graph
from ...runtime.layers.weighted import Quantizable
from ..analysis.scoring import Scorer, find_parts
from ..calibration.collect import blob_shapes, survey
from ..calibration.easyquant import tune_scales
from ..calibration.methods import plan_from_histograms
from ..convert import convert
from ..data.samples import Samples
from ..data.split import hold_back, spread
from ..parallel.mapping import Progress
from ..plan.decisions import Plan, plannable_layers
from ..plan.safety import safe_plan
from ..techniques.zero_shift import drop_idle_clips
from .check import Score, score_models
from .search import Job, search
from .techniques import FOR_TABLES

# What `auto` is never worse than.
RIVALS = ("kl", "minmax")
_MOST_RECHECKED = 64


class Entry(NamedTuple):
    """A method's plan, the files that it gives, and the model as read back from those."""

    plan: Plan
    files: tuple[bytes, bytes]
    graph: Graph


def start_job(
    graph: Graph,
    samples: Samples,
    keep_blobs: Iterable[str],
    threads: int | None,
    progress: Progress | None,
) -> Job:
    """Run the float model over `samples`."""
    kept = list(keep_blobs)
    shapes = blob_shapes(graph, samples)
    scorer = Scorer(find_parts(graph, dict.fromkeys([*graph.output_names, *kept]), shapes))
    found = survey(graph, shapes, samples, scorer.blobs, threads, progress)
    return Job(graph, shapes, scorer, samples, found, threads, progress, keep_blobs=kept)


def plan_with(job: Job, method: str) -> tuple[Graph, Plan]:
    """A float model with the same results as the job's, and the plan for it."""
    if method == "auto":
        return search(job)
    histograms, start = job.survey.histograms, "kl" if method == "eq" else method
    plan = plan_from_histograms(job.graph, histograms, start, job.threads)
    if method == "eq":
        starts = plan.int8_layers
        layers = [x for x in job.graph if isinstance(x, Quantizable) and x.name in starts]
        seen = job.survey.observations
        tuned = job.map("scales", lambda x: tune_scales(x, seen[x.name], starts[x.name]), layers)
        plan.layers |= zip((layer.name for layer in layers), tuned, strict=True)
    plan.layers |= job.settled
    return job.graph, safe_plan(job.graph, plan, job.keep_blobs)


def hold_contest(
    job: Job, method: str, original: Graph, held_back: Samples
) -> tuple[dict[str, Entry], dict[str, Score]]:
    """Each entry, and the scores from best to worst. Only `auto` has rivals."""
    entries = {}
    for name in (method, *RIVALS) if method == "auto" else (method,):
        graph, plan = plan_with(job, name)
        graph = convert(graph, plan, job.keep_blobs)
        drop_idle_clips(graph)
        files = encode_ncnn(graph, fp16=True)
        entries[name] = Entry(plan, files, read_ncnn(*files))
    models = {name: entry.graph for name, entry in entries.items()}
    outputs = [blob for blob in (*job.graph.output_names, *job.keep_blobs) if blob in job.shapes]
    scores = score_models(
        original, models, job.scorer, held_back, outputs, job.threads, job.progress
    )
    ranking = sorted(scores, key=lambda name: -scores[name].judged_db)
    if ranking[0] != method:
        # A few held-back samples can miss all that a rival clips. It must win on the others too.
        fitted = job.samples.subset(spread(len(job.samples), _MOST_RECHECKED))
        again = score_models(original, models, job.scorer, fitted, [], job.threads, job.progress)
        ranking.sort(key=lambda name: again[name].judged_db < again[method].judged_db)
    return entries, {name: scores[name] for name in ranking}


def repeatable_blas() -> threadpool_limits:
    """BLAS adds up in an order that depends on its thread count. Our threads each take a layer."""
    return threadpool_limits(1, "blas")


def plan_table(
    graph: Graph,
    samples: Samples,
    method: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> Plan:
    """The plan of `auto` or `eq` for `graph` as it is: only what a table can hold."""
    plannable_layers(graph)
    fitted, held_back = hold_back(samples) if method == "auto" else (samples, samples)
    with repeatable_blas():
        job = replace(start_job(graph, fitted, (), threads, progress), techniques=FOR_TABLES)
        if method != "auto":
            return plan_with(job, method)[1]
        entries, scores = hold_contest(job, method, graph, held_back)
    return entries[next(iter(scores))].plan
