"""The options that say what a model is fed, declared once for all commands.

def command(model: Path, data: DataOption, inputs: InputOptions) -> None:
    graph = inputs.import_model(model).graph
    samples = inputs.open_samples(graph, data)
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from ...quant.data.input_settings import Request, check_input_names, input_specs
from ...quant.data.samples import Data, Samples, open_samples
from ...runtime.compatibility.releases import parse_release
from ...runtime.errors import DataError, counted
from ...runtime.formats.imported import Imported, Shapes
from ...runtime.formats.load import import_model
from ...runtime.graph import Graph
from ...runtime.layer import Shape
from ...runtime.preprocess import PIXEL_FORMS, PRESETS, Preprocessing
from ...runtime.threads import MAX_THREADS
from ..app import note

Number = TypeVar("Number", int, float)
Texts = list[str] | None

DataOption = Annotated[
    list[str],
    typer.Option(
        "--data",
        metavar="[INPUT=]SOURCE",
        help="A folder, a list file, a YOLO data.yaml, an image, a video, a .npy or a .npz. "
        "With several inputs, give one for each; INPUT=zeros feeds zeros.",
    ),
]


CarryOption = Annotated[
    Texts,
    typer.Option(
        "--carry",
        metavar="STATE=OUTPUT",
        help="Feed this output back to this input from each sample to the next. "
        "The state starts as zeros. Give one for each state.",
    ),
]


def parse_carry(texts: Texts) -> dict[str, str]:
    carry: dict[str, str] = {}
    for text in texts or ():
        state, _, output = (part.strip() for part in text.partition("="))
        if not state or not output:
            raise DataError(f"--carry takes STATE=OUTPUT, such as h0=hn, not {text!r}")
        if carry.setdefault(state, output) != output:
            raise DataError(f"--carry gives the state {state} both {carry[state]} and {output}")
    return carry


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


@dataclass(frozen=True)
class ModelPart:
    """Which part of a model is taken."""

    outputs: Annotated[Texts, _option("NAME,...", "End the model at these tensors.")] = None
    inputs: Annotated[Texts, _option("NAME,...", "Start the model at these tensors.")] = None
    constant: Annotated[
        Texts, _option("INPUT=VALUE", "Fix an input to a number, or to numbers between commas.")
    ] = None

    def part(self) -> dict[str, Any]:
        """The options as keywords of `import_model`."""
        constants = {}
        for text in self.constant or ():
            name, _, value = text.rpartition("=")
            if not name:
                raise DataError(f"a constant is given as INPUT=VALUE, not as {text!r}")
            truth = {"true": "1", "false": "0"}.get(value.strip().lower())
            constants[name] = _parse_numbers(f"the constant {name}", truth or value, _real)
        outputs, inputs = (
            [name.strip() for text in texts or () for name in text.split(",") if name.strip()]
            for texts in (self.outputs, self.inputs)
        )
        return {"outputs": outputs, "inputs": inputs, "constants": constants}


@dataclass(frozen=True)
class PreprocessingOptions(ModelPart):
    """Each preprocessing option holds for all inputs, or as INPUT=VALUE for one."""

    preset: Annotated[
        Texts, _option("|".join(PRESETS), "Usual settings, which the other options override.")
    ] = None
    shape: Annotated[
        Texts,
        _option(
            "W,H,C",
            "The input size; by default the model's own. A side of 0 keeps the aspect ratio. "
            "Like each preprocessing option, it takes INPUT=VALUE to set one input of several.",
        ),
    ] = None
    mean: Annotated[Texts, _option("A,B,C", "Subtracted from pixels of 0 to 255.")] = None
    norm: Annotated[
        Texts, _option("A,B,C", "Multiplied in after the mean, such as 1/255. 1 keeps raw pixels.")
    ] = None
    pixel: Annotated[Texts, _option("|".join(PIXEL_FORMS), "Channel order. Default: RGB.")] = None
    resize: Annotated[Texts, _option("stretch|letterbox|crop", "Default: stretch.")] = None
    pad_value: Annotated[Texts, _option("PIXEL", "The letterbox's border. Default: 114.")] = None
    align: Annotated[
        Texts, _option("center|start", "Where the picture or the crop lies. Default: center.")
    ] = None
    stride: Annotated[Texts, _option("N", "Letterbox only up to a multiple of N.")] = None
    crop_fraction: Annotated[
        Texts, _option("F", "The share that a crop keeps, such as 0.875. Default: 1.")
    ] = None

    def import_model(
        self,
        model: Path,
        outputs: Sequence[str] | None = None,
        ncnn: str | None = None,
        carry: Texts = None,
    ) -> Imported:
        """Open a model of any format, and echo the importer's notes."""
        part = self.part()
        if ends := outputs or part["outputs"]:
            part["outputs"] = list(dict.fromkeys([*ends, *parse_carry(carry).values()]))
        imported = import_model(
            model, shapes=self._onnx_shapes(model), release=parse_release(ncnn), **part
        )
        for line in imported.notes:
            note(line)
        return imported

    def _onnx_shapes(self, model: Path) -> Shapes | None:
        """The fixed sizes among `--shape`, which a dynamic ONNX model may need to be imported."""
        if model.suffix.lower() != ".onnx":
            return None
        fixed = {name: shape for name, shape in parse_shapes(self.shape).items() if min(shape) > 0}
        return fixed.get("") or fixed or None

    def requests(
        self, graph: Graph, saved: Mapping[str, Preprocessing] | None = None
    ) -> dict[str, Request]:
        """What the options, and the record's `saved` settings, say about each input."""
        inputs = graph.input_names
        presets = _by_input("preset", self.preset, inputs)
        values: dict[str, dict[str, Any]] = {name: {} for name in inputs}
        for key, parse in PARSERS.items():
            for name, text in _by_input(key, getattr(self, key), inputs).items():
                values[name][key] = parse(key, text)
        return {
            name: Request(values[name], presets.get(name), (saved or {}).get(name))
            for name in inputs
        }

    def preprocessing(
        self, graph: Graph, saved: Mapping[str, Preprocessing] | None = None
    ) -> dict[str, Preprocessing]:
        """Each input's settings, with the size from the metadata where nothing else gives one."""
        settings = {}
        for name, spec in input_specs(graph, self.requests(graph, saved)).items():
            settings[name] = spec.preprocessing
            if spec.picture_shape and not spec.preprocessing.shape and not spec.model_shape:
                settings[name] = spec.preprocessing.for_images(spec.picture_shape)
        return settings


@dataclass(frozen=True)
class InputOptions(PreprocessingOptions):
    """For the commands that read samples."""

    threads: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_THREADS, metavar="N", help="Default: one per core."),
    ] = None
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Go on without the files that cannot be read.")
    ] = False

    def open_samples(
        self,
        graph: Graph,
        sources: Sequence[str | Path],
        saved: Mapping[str, Preprocessing] | None = None,
        *,
        split: str = "train",
        most: int | None = None,
        carry: Texts = None,
    ) -> Samples:
        """The samples that `--data` or file arguments name. It echoes what was understood."""
        states = parse_carry(carry)
        check_input_names(states, graph.input_names)
        samples = open_samples(
            _data([str(source) for source in sources], graph, states),
            graph,
            self.requests(graph, saved),
            skip_bad=self.skip_bad,
            threads=self.threads,
            split=split,
            most=most,
            carry=states,
        )
        echo_samples(samples)
        return replace(samples, notes=())


def echo_samples(samples: Samples) -> None:
    for fault in samples.skipped:
        note(f"skipped {fault}")
    for line in samples.notes:
        note(line)
    images = samples.preprocessing
    for name, source in samples.rows[0].items():
        if name in samples.carry:
            continue
        if name in images:
            note(f"input {name}: {counted(len(samples), 'image')}, {images[name].describe()}")
            note(f"  {samples.origins[name]}")
            continue
        first = source.load()
        values = f" and values from {first.min():.4g} to {first.max():.4g}" if first.size else ""
        arrays = "1 array, used as it is; it"
        if len(samples) > 1:
            arrays = f"{len(samples)} arrays, used as they are; the first"
        note(f"input {name}: {arrays} has shape {first.shape}{values}")
    if samples.carry:
        streams = sum(not samples.follows(index) for index in range(len(samples)))
        note(
            f"carrying {counted(len(samples.carry), 'state')} through {counted(streams, 'stream')}"
        )


def _parse_numbers(key: str, text: str, kind: Callable[[str], Number]) -> tuple[Number, ...]:
    """Numbers between commas, with or without brackets and spaces."""
    try:
        return tuple(kind(word) for word in text.strip("[]() ").removesuffix(",").split(","))
    except (ValueError, ZeroDivisionError):
        what = "whole numbers" if kind is int else "numbers"
        raise DataError(f"{key} must be {what} between commas, not {text!r}") from None


def _real(text: str) -> float:
    """A number as C++ code spells it, such as 0.017f or 1/255.f."""
    numerator, slash, denominator = (part.strip().removesuffix("f") for part in text.partition("/"))
    return float(numerator) / (float(denominator) if slash else 1)


def parse_number(key: str, text: str, kind: Callable[[str], Number]) -> Number:
    first, *others = _parse_numbers(key, text, kind)
    if others:
        raise DataError(f"{key} must be one number, not {text!r}")
    return first


# How to read each field of Preprocessing, from its name and its text.
PARSERS: dict[str, Callable[[str, str], Any]] = {
    "shape": lambda key, text: _parse_numbers(key, text.replace("x", ","), int),
    "mean": lambda key, text: _parse_numbers(key, text, _real),
    "norm": lambda key, text: _parse_numbers(key, text, _real),
    "pixel": lambda _, text: text,
    "resize": lambda _, text: text,
    "pad_value": lambda key, text: parse_number(key, text, _real),
    "align": lambda _, text: text,
    "stride": lambda key, text: parse_number(key, text, int),
    "crop_fraction": lambda key, text: parse_number(key, text, _real),
}


def parse_shapes(texts: Texts) -> dict[str, Shape]:
    """`--shape [INPUT=]W,H,C` as (c, h, w) by input name, which is "" where none is given."""
    parts = (text.rpartition("=") for text in texts or ())
    return {name: PARSERS["shape"]("shape", value)[::-1] for name, _, value in parts}


def _by_input(key: str, texts: Texts, inputs: Sequence[str]) -> dict[str, str]:
    """One option's value for each input that it is given for."""
    parts = [text.rpartition("=") for text in texts or ()]
    named = {name: value for name, _, value in parts if name}
    check_input_names(named, inputs)
    plain = [value for name, _, value in parts if not name]
    if len(plain) == 1:
        plain *= len(inputs)
    if plain and len(plain) != len(inputs):
        raise DataError(f"{key} is given {len(plain)} times for {counted(len(inputs), 'input')}")
    return dict(zip(inputs, plain, strict=False)) | named


def _data(sources: Sequence[str], graph: Graph, states: Iterable[str] = ()) -> Data:
    """Sources by input where they are named, or where there is one for each of several inputs."""
    inputs = graph.input_names
    named: dict[str, list[str]] = {}
    plain = []
    for source in sources:
        name, equals, path = source.partition("=")
        if equals and (name in inputs or not (Path(source).exists() or Path(name).parent.name)):
            named.setdefault(name, []).append(path)
        else:
            plain.append(source)
    check_input_names(named, inputs)
    others = [name for name in inputs if name not in {*named, *graph.cache_names, *states}]
    if len(others) == 1 and plain:
        named[others[0]] = plain
    elif len(others) == len(plain):
        named |= {name: [source] for name, source in zip(others, plain, strict=True)}
    elif not named:
        return plain
    elif plain:
        raise DataError(f"say which input {plain[0]} is for, as INPUT={plain[0]}")
    return {name: paths[0] if len(paths) == 1 else paths for name, paths in named.items()}
