"""Each input's preprocessing, from what the user, a record and the model say."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...runtime.errors import DataError, suggestion
from ...runtime.formats.metadata import Metadata, read_metadata
from ...runtime.graph import Graph
from ...runtime.layer import Shape
from ...runtime.preprocess import Preprocessing, preset
from .sources import InputSpec

# Among several inputs, those that a model's metadata speaks of.
_PICTURE_INPUTS = ("images", "pixel_values")


@dataclass(frozen=True)
class Request:
    """What the user says about one input."""

    # Fields of Preprocessing, which override all else.
    values: Mapping[str, Any] = field(default_factory=dict)
    preset: str | None = None
    # From the record that `quantize` saved.
    saved: Preprocessing | None = None


Settings = Preprocessing | Request | str
# Settings or a preset's name, for all inputs or by input; or a function that turns each file's
# path or each item into an array or {input: array}.
Preprocess = Settings | Mapping[str, Settings] | Callable[[Any], Any] | None


def input_specs(graph: Graph, given: Preprocess) -> dict[str, InputSpec]:
    inputs = graph.input_names
    by_input = given if isinstance(given, Mapping) else {}
    if isinstance(given, Settings):
        by_input = dict.fromkeys(inputs, given)
    check_input_names(by_input, inputs)
    metadata = read_metadata(graph.path)
    specs = {}
    for name in inputs:
        about_it = metadata if len(inputs) == 1 or name in _PICTURE_INPUTS else Metadata()
        specs[name] = _spec(graph, name, _request(by_input.get(name, Request())), about_it)
    return specs


def _request(given: Settings) -> Request:
    if isinstance(given, Preprocessing):
        defaults = vars(Preprocessing())
        return Request({key: x for key, x in vars(given).items() if x != defaults[key]})
    return Request(preset=given) if isinstance(given, str) else given


def _spec(graph: Graph, name: str, request: Request, metadata: Metadata) -> InputSpec:
    start, origin = _starting_point(request, metadata)
    bare = InputSpec.of(graph, name, Preprocessing())
    size_origin, usual = origin, start.shape if request.preset else None
    # A record has the size that was calibrated. The others serve only where the model states none.
    if start is not request.saved:
        start = replace(start, shape=None)
        if bare.model_shape:
            size_origin = "the model's input"
        elif metadata.preprocessing and metadata.preprocessing.shape and bare.rank in (None, 3):
            size_origin, usual = metadata.origin, metadata.preprocessing.shape
    settings = replace(start, **request.values)
    if settings.shape and len(settings.shape) == 2 and bare.rank == 3:
        # A width and a height, for an input that has channels too.
        channels = bare.model_shape[0] if bare.model_shape and not settings.pixel else 0
        settings = replace(settings, shape=(*settings.shape, channels))
    return replace(
        InputSpec.of(graph, name, settings),
        picture_shape=_channels_first(usual) if usual else None,
        takes_ids=any(layer.type_name == "Embed" for layer in graph.readers(name)),
        origin=_describe_origins(list(request.values), size_origin, origin),
        metadata_fault=metadata.fault,
    )


def _channels_first(shape: Shape) -> Shape:
    """(w, h) or (w, h, c) as (c, h, w), where 0 channels are any number."""
    width, height, *channels = shape
    return channels[0] if channels else 0, height, width


def _starting_point(request: Request, metadata: Metadata) -> tuple[Preprocessing, str]:
    """The settings that single options override, and where they are from."""
    if request.preset:
        return preset(request.preset), f"the preset {request.preset}"
    if request.saved:
        return request.saved, "the record of quantize"
    # Who gives a mean or a norm knows the app, which need not do what the metadata says.
    if metadata.preprocessing and not {"mean", "norm"} & request.values.keys():
        return metadata.preprocessing, metadata.origin
    return Preprocessing(), "the defaults"


def _describe_origins(given: Sequence[str], size_origin: str, origin: str) -> str:
    parts = [f"{', '.join(given).replace('_', ' ')} as given"] if given else []
    if "shape" not in given and size_origin != origin:
        parts.append(f"shape from {size_origin}")
    rest = "the rest" if parts else "all settings"
    return "; ".join([*parts, f"{rest} from {origin}"])


def check_input_names(names: Iterable[str], inputs: Sequence[str]) -> None:
    for name in names:
        if name not in inputs:
            raise DataError(
                f"the model has no input {name}{suggestion(str(name), inputs)}; "
                f"it has {', '.join(inputs)}"
            )
