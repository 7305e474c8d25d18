"""Pairs of models to compare, and a way to try a task on made-up outputs."""

from dataclasses import replace

import numpy as np

from ncnnq.quant import calibrate, compare, open_samples
from ncnnq.quant.convert import convert
from ncnnq.quant.parallel.mapping import Sample
from ncnnq.quant.plan.plan import make_plan
from ncnnq.quant.tasks import choose_task
from ncnnq.quant.tasks.probes import Probe
from ncnnq.quant.tasks.task import TaskContext, TaskOptions
from ncnnq.runtime.layers.elementwise import ReLU
from ncnnq.runtime.preprocess import Preprocessing
from support.corpus import CORPUS, about
from support.graphs import graph_of


def to_int8(graph, data, preprocessing=None):
    return convert(graph, calibrate(graph, data, preprocessing, method="minmax", threads=1))


def spoiled(plan, name, inputs=1, weights=1):
    """The plan with one layer's scales multiplied, as a slip in a table would."""
    old = plan.layers[name]
    scales = {"input_scale": old.input_scale * inputs}
    scales["weight_scales"] = (old.weight_scales[0] * weights,)
    return make_plan(plan.graph, plan.layers | {name: replace(old, **scales)})


def analyse(graph, int8, data, preprocessing=None):
    return compare(graph, int8, data, preprocessing, layers=True, threads=1).analysis


def task_for(outputs, size=(64, 64), data=None, preprocessing=None, labels=None, **options):
    """The task that is chosen for a model with these outputs."""
    graph = graph_of(*(ReLU(name, ["data"], [name]) for name in outputs))
    data = data or [np.zeros((3, *size[::-1]), np.float32)]
    samples = open_samples(data, graph, preprocessing)
    probes = [Probe(0, samples[0], outputs)]
    return choose_task(TaskContext(graph, samples, probes, TaskOptions(**options), labels))


def sample(position=0, size=(64, 64)):
    return Sample(position, "", {"data": np.zeros((3, *size[::-1]), np.float32)})


def score(task, pairs, size=(64, 64)):
    """The task's metrics for pairs of the float and the int8 model's outputs."""
    counts = {}
    for position, (expected, actual) in enumerate(pairs):
        for key, value in task.observe(sample(position, size), expected, actual).counts.items():
            counts[key] = counts[key] + value if key in counts else value
    return {figure.name: figure.value for figure in task.metrics(counts)}


def corpus_data(name, count, resize="stretch"):
    """Some of a corpus model's evaluation images, and its preprocessing."""
    facts = about(name)
    files = sorted((CORPUS / "images" / f"{facts['images']}-eval").glob("*.jpg"))[:count]
    return files, Preprocessing(
        facts["shape"], facts["mean"], facts["norm"], facts["pixel"], resize
    )
