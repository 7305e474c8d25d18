"""The steps of `ncnnq quantize`, once its model and its samples are open."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from ..quant.comparison import Comparison, compare
from ..quant.comparison.speed import measure_speed
from ..quant.data.samples import Samples
from ..quant.llm.pipeline import quantize_weights
from ..quant.pipeline import quantize
from ..quant.quantized import Quantized
from ..quant.recipe import Recipe
from ..quant.reports.findings import ModelFacts, Speed
from ..runtime.errors import DataError
from ..runtime.formats.imported import Imported
from .app import progress_bars
from .options.blocks import BlockOptions


@dataclass(frozen=True)
class QuantizeRun:
    recipe: Recipe
    source: Imported
    samples: Samples
    # The keywords of `compare` that say what the outputs mean.
    task: dict[str, Any]
    threads: int | None

    def in_int8(self, scheduler: str | None) -> Quantized:
        # The samples have been read, and carry their states already.
        keywords = self.recipe.keywords | self.task
        keywords.update(carry=None, skip_bad=False)
        with progress_bars() as progress:
            result = quantize(
                self.source,
                self.samples,
                scheduler=scheduler,
                threads=self.threads,
                progress=progress,
                **keywords,
            )
        return self._with_recipe(result)

    def in_blocks(self, blocks: BlockOptions, scheduler: str | None) -> Quantized:
        recipe = self.recipe
        if recipe.all_int8 or recipe.int8_share is not None or recipe.require or scheduler:
            raise DataError(
                "weights in blocks take no --all-int8, --int8-share, --require or --scheduler"
            )
        with progress_bars() as progress:
            result = quantize_weights(
                self.source.graph,
                self.samples,
                bits=blocks.weight_bits,
                block=blocks.block,
                max_size=blocks.max_bytes,
                method=recipe.method,
                keep_float=recipe.keep_float,
                ncnn=recipe.ncnn,
                threads=self.threads,
                progress=progress,
            )
        return self._with_recipe(result)

    def _with_recipe(self, result: Quantized) -> Quantized:
        """The pipeline was given objects, so it knows no paths. The preset is in the settings."""
        recipe = replace(self.recipe, preset=[])
        return replace(result, record=replace(result.record, recipe=recipe))

    def speed(self, result: Quantized) -> Speed | None:
        inputs, graphs = result.held_back[0], (self.source.graph, result.graph)
        # The cost models do not know weights in blocks.
        target = self.recipe.target.strip().lower() if result.record.int8_layers else "x86"
        return measure_speed(graphs, (inputs, inputs), target=target)

    def report(self, result: Quantized, speed: Speed | None, output: Path) -> Comparison:
        with progress_bars() as progress:
            comparison = compare(
                self.source.graph,
                result.graph,
                result.held_back,
                labels=self.recipe.labels,
                layers=True,
                engine=result.record.checked_in,
                threads=self.threads,
                progress=progress,
                titles=(self.recipe.model or "float model", output),
                **self.task,
            )
        return replace(
            comparison,
            float_model=_sized(comparison.float_model, result.record.source_bytes),
            int8_model=_sized(comparison.int8_model, len(result.param) + len(result.weights)),
            speed=speed,
            curve=result.record.curve,
        )


def _sized(facts: ModelFacts, size: int | None) -> ModelFacts:
    """With the size of the files, in place of that of the weights in memory."""
    return structs.replace(facts, bytes=size or facts.bytes)
