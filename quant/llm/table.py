"""The table of ncnnllm2table: a row of block scales for each matrix, and files of GPTQ's levels."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.errors import DataError, ModelError, choose, suggestion
from ...runtime.files import read_bytes, read_lines
from ...runtime.graph import Graph
from ...runtime.layer import Array
from ...runtime.layers.blocks import BlockFormat, BlockMatrix, BlockQuantizable, pack
from ...runtime.layers.matrix import Gemm
from .layers import Fitted, block_layers, check_finite
from .methods import METHODS, block_format, nearest_levels

_FACTORS = "_input_scale"
_KEYS = ("bits", "block", "method", "qweight")


class _Row(NamedTuple):
    place: str
    settings: dict[str, str]
    values: Array


def _row_keys(layer: BlockQuantizable) -> list[str]:
    # A Gemm's A would be number 0.
    numbers = [1] if isinstance(layer, Gemm) else range(len(layer.matrices()))
    return [f"{layer.name}_param_{number}" for number in numbers]


def table_layers(graph: Graph) -> list[BlockQuantizable]:
    layers = block_layers(graph)
    names: set[str] = set()
    for layer in layers:
        if layer.name in names:
            raise ModelError(
                f"a table cannot tell apart the layers named {layer.name}. Rename one in the "
                ".param, or use `ncnnq quantize --weight-bits`."
            )
        names.add(layer.name)
    return layers


def table_files(fitted: Fitted, method: str, path: Path) -> dict[Path, bytes]:
    """The table, and beside it the levels that its scales alone would not give."""
    files: dict[Path, bytes] = {}
    lines = []
    for layer, matrices in fitted.items():
        for key, blocks in zip(_row_keys(layer), matrices, strict=True):
            head = f"{key} bits={blocks.format.bits} block={blocks.format.block} method={method}"
            if METHODS[method].compensates:
                levels = _unused_path(path, key, files)
                files[levels] = blocks.packed.tobytes()
                head += f" qweight={levels.name}"
            lines.append(_format_row(head, blocks.scales))
            if blocks.factors is not None:
                lines.append(_format_row(f"{key}{_FACTORS} method={method}", blocks.factors))
    return files | {path: "".join(lines).encode()}


def _unused_path(table: Path, key: str, taken: dict[Path, bytes]) -> Path:
    stem = re.sub(r"[^\w.-]", "_", f"{table.name}.{key}")
    # Some file systems do not tell capitals from small letters.
    names = {path.name.lower() for path in taken}
    while f"{stem}.qweight".lower() in names:
        stem += "_"
    return table.with_name(f"{stem}.qweight")


def _format_row(head: str, values: Array) -> str:
    # Nine digits identify a float32.
    return " ".join([head, *(f"{value:.9g}" for value in values.ravel().tolist())]) + "\n"


def read_table(graph: Graph, path: Path) -> Fitted:
    """The blocks that a table gives the layers of `graph`. A layer without rows has none."""
    keys = {layer: _row_keys(layer) for layer in table_layers(graph)}
    known = {key + ending for own in keys.values() for key in own for ending in ("", _FACTORS)}
    rows: dict[str, _Row] = {}
    for number, line in read_lines(path, "table"):
        place, (key, *words) = f"{path}:{number}", re.split(r"[ \t]+", line)
        if key.startswith("#") and key not in known:
            continue
        if key not in known:
            raise DataError(
                f"{place}: the model has no layer that takes the row {key[:255]}"
                f"{suggestion(key[:255], known)}. Is it the table of another model?"
            )
        if key in rows:
            raise DataError(f"{place}: {key} is already at {rows[key].place}")
        rows[key] = _parse_row(place, words)
    fitted: Fitted = {}
    for layer, own in keys.items():
        if not (present := [key for key in own if key in rows]):
            continue
        if missing := [key for key in own if key not in rows]:
            raise DataError(f"{rows[present[0]].place}: this row needs {', '.join(missing)} too")
        check_finite(layer)
        fitted[layer] = [
            _blocks(layer.weights[matrix.name], rows[key], rows.get(key + _FACTORS), path.parent)
            for key, matrix in zip(own, layer.matrices(), strict=True)
        ]
        if len({blocks.format for blocks in fitted[layer]}) > 1:
            raise DataError(f"{rows[own[0]].place}: {layer.name}'s rows need one bits= and block=")
    if not fitted:
        raise DataError(f"{path}: nothing would be quantized: the table has no row of scales")
    return fitted


def _parse_row(place: str, words: list[str]) -> _Row:
    count = next((index for index, word in enumerate(words) if "=" not in word), len(words))
    try:
        pairs = (word.split("=", 1) for word in words[:count])
        settings = {choose("a key", key, _KEYS): value for key, value in pairs}
        with np.errstate(over="ignore"):
            values = np.array(words[count:], np.float32)
    except (DataError, ValueError) as error:
        raise DataError(f"{place}: {str(error)[:200]}") from None
    if not ((values > 0) & np.isfinite(values)).all():
        raise DataError(f"{place}: every scale must be positive and finite")
    return _Row(place, settings, values)


def _blocks(weights: Array, row: _Row, factor_row: _Row | None, folder: Path) -> BlockMatrix:
    try:
        form = block_format(row.settings.get("bits", ""), row.settings.get("block", ""))
    except DataError as error:
        raise DataError(f"{row.place}: {error}") from None
    width = weights.shape[1]
    scales = _shaped(row, form.scale_shape(weights.shape))
    factors = _shaped(factor_row, (width,)) if factor_row else None
    if "qweight" in row.settings:
        packed = _read_levels(row, folder / row.settings["qweight"], form, weights)
    else:
        scaled = weights if factors is None else weights / factors
        packed = pack(nearest_levels(scaled, scales, form, -form.top_level), form.bits)
    return BlockMatrix(form, width, packed, scales, factors)


def _shaped(row: _Row, shape: tuple[int, ...]) -> Array:
    if row.values.size != (count := int(np.prod(shape))):
        raise DataError(
            f"{row.place}: it has {row.values.size} scales, but the layer takes {count}. "
            "Is it the table of another model?"
        )
    return row.values.reshape(shape)


def _read_levels(row: _Row, path: Path, form: BlockFormat, weights: Array) -> Array:
    shape, content = form.packed_shape(weights.shape), read_bytes(path)
    if len(content) != (size := shape[0] * shape[1]):
        raise DataError(f"{row.place}: {path} has {len(content)} bytes, but the layer takes {size}")
    return np.frombuffer(content, np.uint8).reshape(shape)
