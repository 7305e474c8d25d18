"""The lines of a .pnnx.param, and the arrays that they name in the .pnnx.bin."""

import io
import math
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError
from ...files import Readable, read_bytes, read_lines, source_name
from ...layer import Array
from ..param import MAGIC, MAX_LAYERS

MAX_AXES = 8

_TENSOR = re.compile(r"\(([^()]*)\)(\w+)")
_CONSTANTS = {"None": None, "()": None, "[]": None, "True": True, "False": False}
_DTYPES = {
    **{"f16": "<f2", "f32": "<f4", "f64": "<f8", "bf16": "<u2", "bool": "?"},
    **{"i8": "i1", "u8": "u1", "i16": "<i2", "i32": "<i4", "i64": "<i8"},
}


class TensorType(NamedTuple):
    """A size is None where it varies."""

    shape: tuple[int | None, ...]
    dtype: str


class Output(NamedTuple):
    """What the file tells of one result of an operator."""

    stated: TensorType | None
    is_read: bool


@dataclass
class Node:
    """One operator. `keywords` pairs an argument's name with the operand that is passed for it."""

    line: int
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, TensorType] = field(default_factory=dict)
    keywords: list[tuple[str, str]] = field(default_factory=list)
    operand_types: dict[str, TensorType] = field(default_factory=dict)


def read_nodes(source: Readable) -> list[Node]:
    name = source_name(source, "param")
    lines = read_lines(source, ".pnnx.param file")
    if len(lines) < 2 or lines[0][1] != MAGIC:
        raise ModelError(f"{name}: not a .pnnx.param file: its first line must be {MAGIC}")
    (number, counts), *body = lines[1:]
    if counts.split()[0] != str(len(body)) or len(body) > MAX_LAYERS:
        raise ModelError(
            f"{name}:{number}: it must count the {len(body)} operators that follow, "
            f"of which there may be {MAX_LAYERS}"
        )
    nodes = []
    for number, line in body:
        try:
            nodes.append(_parse_node(number, line.split()))
        except ValueError as error:
            raise ModelError(f"{name}:{number}: {error}") from None
    return nodes


def _parse_node(number: int, words: list[str]) -> Node:
    if len(words) < 4 or not (words[2] + words[3]).isdecimal():
        raise ValueError("an operator's line starts with a type, a name and two operand counts")
    inputs_end = 4 + int(words[2])
    outputs_end = inputs_end + int(words[3])
    if len(words) < outputs_end:
        raise ValueError("the line names fewer operands than it declares")
    node = Node(number, words[0], words[1], words[4:inputs_end], words[inputs_end:outputs_end])
    for word in words[outputs_end:]:
        key, _, text = word.partition("=")
        if not key or not text:
            raise ValueError(f"cannot read {word[:60]}: expected key=value")
        if key[0] == "@":
            node.arrays[key[1:]] = _parse_tensor_type(text)
        elif key[0] == "#":
            node.operand_types[key[1:]] = _parse_tensor_type(text)
        elif key[0] == "$":
            node.keywords.append((key[1:], text))
        else:
            node.params[key] = text if key == "expr" else _parse_value(text)
    return node


def _parse_value(text: str) -> Any:
    if text not in _CONSTANTS and text[0] + text[-1] in ("()", "[]"):
        return tuple(map(_parse_item, text[1:-1].split(",")))
    return _parse_item(text)


def _parse_item(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _CONSTANTS.get(text, text)


def _parse_tensor_type(text: str) -> TensorType:
    match = _TENSOR.fullmatch(text)
    sizes = match[1].split(",") if match and match[1] else []
    if not match or not all(re.fullmatch(r"[0-9]{1,10}|\?|%\w+", size) for size in sizes):
        raise ValueError(f"cannot read {text[:60]}: expected a shape and a type, as in (1,3)f32")
    if len(sizes) > MAX_AXES:
        raise ValueError(f"a tensor may have up to {MAX_AXES} axes, not {len(sizes)}")
    return TensorType(tuple(int(size) if size.isdecimal() else None for size in sizes), match[2])


class Archive:
    """A .pnnx.bin: an uncompressed zip file with one member for each array."""

    def __init__(self, source: Readable) -> None:
        self.name = source_name(source, "bin")
        content = read_bytes(source)
        # No more is read than the file holds, however its directory or the .param repeat things.
        self.unread = len(content)
        self.contents: dict[str, bytes] = {}
        try:
            self.members = zipfile.ZipFile(io.BytesIO(content))
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            raise ModelError(f"{self.name}: not a .pnnx.bin, or not a whole one") from None

    def _content(self, member: str, size: int) -> bytes:
        info = self.members.getinfo(member)
        if member not in self.contents and info.file_size <= self.unread and not info.compress_type:
            self.unread -= info.file_size
            self.contents[member] = self.members.read(info)
        if len(self.contents[member]) != size:
            raise KeyError(member)
        return self.contents[member]

    def array(self, member: str, stated: TensorType) -> Array:
        shape = [size for size in stated.shape if size is not None]
        if stated.dtype not in _DTYPES or len(shape) != len(stated.shape):
            raise ModelError(f"the array {member} needs fixed sizes and a real number type")
        size = math.prod(shape) * np.dtype(_DTYPES[stated.dtype]).itemsize
        try:
            content = self._content(member, size)
        except KeyError:
            raise ModelError(
                f"{self.name} has no array {member} of {size} bytes. Is it this model's?"
            ) from None
        except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError, OverflowError):
            raise ModelError(f"{self.name} is damaged at the array {member}") from None
        array = np.frombuffer(content, _DTYPES[stated.dtype]).reshape(shape)
        if stated.dtype == "bf16":
            return (array.astype(np.uint32) << 16).view(np.float32)
        return array if stated.dtype == "bool" else array.astype(np.float32, copy=False)
