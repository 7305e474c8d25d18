"""`--recipe`: a record or a hand-written file gives the defaults of the other options."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ...quant.data.input_settings import check_input_names
from ...quant.recipe import Recipe, read_recipe
from ...quant.record import Record, read_record
from ...runtime.errors import DataError
from ...runtime.json_files import read_json
from ...runtime.preprocess import Preprocessing
from ..app import reported_failures


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    recipe: Recipe
    # Where the recipe is that of an earlier run.
    record: Record | None = None

    @classmethod
    def read(cls, path: Path) -> "RecipeFile":
        if "version" not in read_json(path, dict[str, Any], "recipe"):
            return cls(path, read_recipe(path).read_in(path.parent))
        record = read_record(path)
        # Version 0.1.0 kept only the method and the preprocessing.
        recipe = record.recipe or Recipe(method=record.method or "auto")
        return cls(path, recipe.read_in(path.parent), record)

    def preprocessing(self, inputs: list[str]) -> dict[str, Preprocessing]:
        given = self.recipe.preprocessing
        if not all(isinstance(values, dict) for values in given.values()):
            given = dict.fromkeys(inputs, given)
        try:
            found = {name: Preprocessing.from_dict(values) for name, values in given.items()}
            found = self.record.stated_preprocessing if self.record else found
            check_input_names(found, inputs)
        except DataError as error:
            raise DataError(f"{self.path}: {error}") from None
        return found

    def changes(self, record: Record) -> list[str]:
        """Warnings on how a run differs from the recorded one."""
        if not (old := self.record):
            return []
        before, after = (sorted(x.source_sha256.values()) for x in (old, record))
        if before and before != after:
            return [f"the float model has changed since {self.path} was written."]
        is_repeat = record.recipe == self.recipe and record.preprocessing == old.preprocessing
        if is_repeat and old.sha256 != record.sha256:
            cause = "the samples have changed, or this CPU rounds differently"
            if old.tool_version != record.tool_version:
                cause = f"ncnnq {old.tool_version} wrote those"
            return [f"the files differ from those in {self.path}: {cause}."]
        return []


def _set_defaults(context: typer.Context, path: Path | None) -> Path | None:
    if path:
        with reported_failures():
            recipe = replace(RecipeFile.read(path).recipe, preprocessing={})
        context.default_map = {
            name: [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else value
            for name, value in vars(recipe).items()
            if value not in (None, [], {})
        }
    return path


RecipeOption = Annotated[
    Path | None,
    typer.Option(
        "--recipe",
        metavar="FILE.json",
        is_eager=True,
        callback=_set_defaults,
        help="Take the model, the data and the options from an earlier run's record, or from a "
        "file of your own. What you give here overrides it.",
    ),
]
