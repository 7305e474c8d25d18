"""ncnn's .param: one line of text per layer."""

import re
from pathlib import Path
from typing import TypeVar

from ..errors import ModelError
from ..files import Readable, read_lines, source_name
from ..graph import Graph
from ..layer import LAYER_TYPES, Layer, ParamValue, as_float32, layer_type
from . import guard

LayerType = TypeVar("LayerType", bound=Layer)

MAGIC = "7767517"
MAX_LAYERS = 100_000
MAX_NAME_BYTES = 255
KEY_COUNT = 32
# An array that starts with its length is stored under this number minus its key.
COUNTED_ARRAY = -23300

_TORCH_PREFIXES = ("torch.", "torchvision.", "Tensor.", "F.", "nn.", "pnnx.", "aten::", "prim::")
_WORD = re.compile(r'-?[0-9]+="[^"]*"|[^ \t]+')
_WHOLE = re.compile(r"[-+]?[0-9]{1,10}")
_DECIMAL = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|inf)")


class Unknown(Layer):
    """Holds the place of a layer whose type is not known, until that is cut off."""

    complaint = ""


def read_param(source: Readable, keep_unknown: bool = False) -> Graph:
    """The graph of a .param, still without weights."""
    name = source_name(source, "param")
    lines = read_lines(source, ".param file")
    if not lines or lines[0][1] != MAGIC:
        raise ModelError(f"{name}: not an ncnn .param file: its first line must be {MAGIC}")
    counts = lines[1][1].split() if len(lines) > 1 else []
    if len(counts) != 2 or not all(map(_WHOLE.fullmatch, counts)):
        raise ModelError(f"{name}: the line after {MAGIC} must hold the layer and blob counts")
    # The blob count is not checked: real files overstate it.
    layer_count = int(counts[0])
    if not 0 < layer_count <= MAX_LAYERS:
        raise ModelError(f"{name}:{lines[1][0]}: the layer count must be 1 to {MAX_LAYERS}")
    if layer_count != len(lines) - 2:
        raise ModelError(
            f"{name}:{lines[1][0]}: it declares {layer_count} layers, "
            f"but {len(lines) - 2} lines follow"
        )
    graph = Graph()
    for number, line in lines[2:]:
        if guard.is_guard(line):
            continue
        try:
            graph.append(_parse_layer(line))
        except ModelError as error:
            complaint = f"{name}:{number}: {_torch_advice(name, line) or error}"
            if not keep_unknown or line.split()[0] in LAYER_TYPES:
                raise ModelError(complaint) from None
            graph.append(_placeholder(line, complaint))
    return graph


def _placeholder(line: str, complaint: str) -> Unknown:
    try:
        layer, _ = _parse_wiring(_WORD.findall(line), Unknown)
    except ModelError:
        raise ModelError(complaint) from None
    layer.complaint = complaint
    return layer


def _torch_advice(name: str, line: str) -> str | None:
    """What to do about an operator that pnnx could not turn into an ncnn layer."""
    kind = line.split()[0]
    if kind in LAYER_TYPES or not kind.startswith(_TORCH_PREFIXES):
        return None
    beside = Path(name.removesuffix(".param").removesuffix(".ncnn") + ".pnnx.param")
    instead = beside if beside.is_file() else "the .pnnx.param that pnnx writes, or an ONNX export"
    return (
        f"{kind} is a PyTorch operator that pnnx left in this file, and ncnn has no such layer. "
        f"Give {instead} to ncnnq in its place, register the layer with --plugin, "
        "or end the model before it with --outputs."
    )


def _parse_wiring(words: list[str], kind: type[LayerType]) -> tuple[LayerType, list[str]]:
    """The layer with its name and blobs, and the words that are left."""
    if len(words) < 4 or not all(re.fullmatch("[0-9]{1,6}", word) for word in words[2:4]):
        raise ModelError("a layer line starts with a type, a name and two blob counts")
    inputs_end = 4 + int(words[2])
    outputs_end = inputs_end + int(words[3])
    layer = kind(words[1], words[4:inputs_end], words[inputs_end:outputs_end])
    if len(words) < outputs_end:
        raise layer.error("the line names fewer blobs than it declares")
    return layer, words[outputs_end:]


def _parse_layer(line: str) -> Layer:
    words = _WORD.findall(line)
    layer, settings = _parse_wiring(words, layer_type(words[0]))
    declared = layer.declared_params
    for word in settings:
        try:
            key, value = _parse_setting(word)
        except ValueError as error:
            raise layer.error(f"cannot read {word[:60]}: {error}") from None
        if key in declared:
            setattr(layer, declared[key].name, value)
        else:
            layer.params[key] = value
    layer.validate()
    return layer


def _parse_setting(word: str) -> tuple[int, ParamValue]:
    key_text, _, text = word.partition("=")
    if not text or not _WHOLE.fullmatch(key_text):
        raise ValueError("expected key=value")
    counted = int(key_text) <= COUNTED_ARRAY
    key = COUNTED_ARRAY - int(key_text) if counted else int(key_text)
    if not 0 <= key < KEY_COUNT:
        raise ValueError(f"keys run from 0 to {KEY_COUNT - 1}")
    if not counted and (text[0] == '"' or text[0].isalpha()) and not text.startswith("inf"):
        return key, text.strip('"')
    numbers = [_parse_number(item) for item in text.removesuffix(",").split(",")]
    if counted and (count := numbers.pop(0)) != len(numbers):
        raise ValueError(f"it declares {count} values, but has {len(numbers)}")
    if not counted and "," not in text:
        return key, numbers[0]
    whole = all(isinstance(number, int) for number in numbers)
    return key, tuple(numbers if whole else map(float, numbers))


def _parse_number(text: str) -> int | float:
    if _WHOLE.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return as_float32(float(text))
    raise ValueError(f"{text[:20]!r} is not a number")


def format_param(graph: Graph) -> str:
    lines, blobs = list(map(_format_layer, graph)), len(graph.blob_names)
    if guarding := guard.guard_lines(graph):
        lines, blobs = lines + guarding, blobs + guard.BLOBS
    return "\n".join([MAGIC, f"{len(lines)} {blobs}", *lines]) + "\n"


def _format_layer(layer: Layer) -> str:
    layer.validate()
    for name in (layer.name, *layer.outputs):
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES or re.search(r"[ \t\r\n]", name):
            raise layer.error(f"ncnn needs names of 1 to 255 bytes without spaces, not {name!r}")
    head = f"{layer.type_name:<24} {layer.name:<24} {len(layer.inputs)} {len(layer.outputs)}"
    settings = [_format_setting(key, value) for key, value in sorted(layer.params.items())]
    return " ".join([head, *layer.inputs, *layer.outputs, *settings])


def _format_setting(key: int, value: ParamValue) -> str:
    if isinstance(value, str):
        return f'{key}="{value}"'
    if isinstance(value, tuple):
        # Every release reads the counted spelling; only newer ones read the other.
        return f"{COUNTED_ARRAY - key}=" + ",".join(map(_format_number, (len(value), *value)))
    return f"{key}={_format_number(value)}"


def _format_number(number: int | float) -> str:
    # Nine digits identify a float32, and with a sign they fill the 15 characters that ncnn reads.
    return str(number) if isinstance(number, int) else f"{number:.8e}"
