"""`compare`'s metrics for the models that `quantize` makes, on parts of its samples."""

from collections.abc import Mapping
from functools import reduce

from ...runtime.execution.remembering import RememberingNet
from ...runtime.graph import Graph
from ..data.samples import Samples
from ..parallel.mapping import Sample, map_samples
from ..recipe import Options
from ..reports.findings import check_limits
from ..tasks import choose_task
from ..tasks.metrics import Metric
from ..tasks.probes import by_detail, run_probes
from ..tasks.task import TaskContext, TaskOptions
from .evaluation import Runner, ScoringJob, Totals, figures_of
from .pair import LoadedModel, Pair


class Judge:
    """It reads the task and the labels once, and shares the float model's results with the check.

    `probed` is the part of `samples` from which it learns how to read the outputs.
    """

    def __init__(
        self,
        original: Graph,
        reference: RememberingNet,
        samples: Samples,
        probed: Samples,
        options: Options,
        threads: int | None = None,
    ) -> None:
        self.original, self.reference = original, reference
        self.samples, self.threads = samples, 1 if samples.carry else threads
        reading = TaskOptions(
            options.task, options.names, options.decoder, options.anchors, options.confidence
        )
        positions = samples.positions_of(probed)
        order = [positions[index] for index in by_detail(probed)]
        probes = run_probes(samples, order, self._runner(original, reference).float_outputs)
        self.task = choose_task(TaskContext(original, samples, probes, reading, options.labels))
        self._first = samples.subset(order[:1])

    def check_limits(self, limits: Mapping[str, float]) -> None:
        """Refuse a limit on a metric that this task does not have."""
        check_limits(limits, list(self.score(self.original, self.reference, self._first).values()))

    def score(self, graph: Graph, net: RememberingNet, part: Samples) -> dict[str, Metric]:
        runner, positions = self._runner(graph, net), self.samples.positions_of(part)
        following = frozenset(x for index, x in enumerate(positions) if part.follows(index))
        job = ScoringJob(runner, self.task, following=following)

        def score(sample: Sample) -> Totals:
            # Labels go by the position among all samples.
            return job.score(sample._replace(position=positions[sample.position]))

        totals = reduce(Totals.merge, map_samples(score, part, self.threads))
        return {figure.name: figure for figure in figures_of(self.task, totals, runner.pair)}

    def _runner(self, graph: Graph, net: RememberingNet) -> Runner:
        pair = Pair.of(LoadedModel(self.original), LoadedModel(graph))
        pair = pair.streaming(self.samples.carry)
        return Runner(pair, "ncnn", nets=(self.reference, net))
