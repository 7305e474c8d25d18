"""ncnn's calibration table: a plan as rows of scales."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...runtime.compatibility.limits import upstream_weight_limit
from ...runtime.errors import DataError, ModelError, suggestion
from ...runtime.files import Readable, StrPath, read_lines, source_name, write_atomically
from ...runtime.graph import Graph
from ...runtime.layer import Array, Layer
from ...runtime.layers.weighted import Quantizable
from .decisions import (
    Decision,
    FloatLayer,
    Int8Layer,
    calibrated_layers,
    input_scale,
    matching_layers,
    plannable_layers,
)
from .plan import Plan, make_plan

# Gemm and SDPA have no rows to leave out, so a comment keeps them float. Upstream skips it.
_FLOAT_COMMENT = re.compile(r"#\s*float\s+(\S+)(?:\s+\((.*)\))?")
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)", re.I | re.A)
# How Microsoft's C library prints NaN.
_WINDOWS_NAN = "-nan(ind)"
# EasyQuant, the boldest method, clips a filter at half its peak.
_MOST_CLIPPING = 3


class _Row(NamedTuple):
    place: str
    scales: Array


def format_table(graph: Graph, plan: Plan) -> str:
    """The table, in upstream's order: weight rows, input rows, then the weight-only layers."""
    weights, inputs, others = [], [], []
    plan.check_is_for(graph)
    for layer in table_layers(graph):
        decision = plan.layers[layer.name]
        if isinstance(decision, FloatLayer):
            if not layer.needs_calibration and not layer.weight_scales():
                others.append(f"# float {layer.name} ({decision.reason})\n")
            continue
        rows = [
            _format_row(_weight_key(layer, index), scales)
            for index, scales in enumerate(decision.weight_scales)
        ]
        if decision.input_scale is None:
            others += rows
        else:
            weights += rows
            inputs.append(_format_row(layer.name, np.array([decision.input_scale])))
    return "".join([*weights, *inputs, *others])


def _format_row(key: str, scales: Array) -> str:
    # Nine digits identify a float32.
    return " ".join([key, *(f"{scale:.9g}" for scale in scales.tolist())]) + "\n"


def _weight_key(layer: Layer, index: int) -> str:
    return f"{layer.name}_param_{index}"


def write_table(graph: Graph, plan: Plan, path: StrPath) -> None:
    write_atomically({path: format_table(graph, plan).encode()})


def holds_table(path: StrPath) -> bool:
    """Whether an existing file is empty or looks like a table, and so may be replaced by one."""
    try:
        lines = [line for _, line in read_lines(path, "table") if not line.startswith("#")]
    except DataError:
        return False
    return not lines or any(re.match(r"\S+_param_\d\s", line) for line in lines)


def table_layers(graph: Graph) -> list[Layer]:
    """The layers that a table decides on. It refuses a model whose rows would be ambiguous."""
    layers = plannable_layers(graph)
    names = {layer.name for layer in layers if layer.needs_calibration}
    for layer in layers:
        if (key := _weight_key(layer, 0)) in names:
            raise ModelError(
                f"a table cannot tell the layer {key} from the weights of the layer {layer.name}. "
                "Rename one in the .param, or use `ncnnq quantize`."
            )
    return layers


def read_table(
    graph: Graph,
    source: Readable | None,
    keep_float: Iterable[str] = (),
    keep_blobs: Iterable[str] = (),
    release: int | None = None,
) -> Plan:
    """The plan that a table, or the lack of one, states for `graph`."""
    layers = table_layers(graph)
    lengths = {layer: _row_lengths(layer) for layer in layers}
    wanted = {key: length for keys in lengths.values() for key, length in keys.items()}
    rows: dict[str, _Row] = {}
    comments: dict[str, str] = {}
    for place, line in _lines(source):
        # Not split(): a layer's name may hold any space that is not ASCII.
        key, *words = re.split(r"[ \t]+", line)
        if key in wanted:
            row = _Row(place, _parse_scales(place, key, words, wanted[key]))
            if not np.array_equal(rows.setdefault(key, row).scales, row.scales, equal_nan=True):
                raise DataError(f"{place}: {key} has other scales at {rows[key].place}")
        elif match := _FLOAT_COMMENT.fullmatch(line):
            comments[match[1]] = match[2] or "the table says so"
        elif not key.startswith("#"):
            raise DataError(
                f"{place}: the model has no layer that takes the row {key[:255]}"
                f"{suggestion(key[:255], wanted)}. Is this a table, and for this model?"
            )
    comments |= dict.fromkeys(matching_layers(layers, keep_float), "kept float on request")
    decisions = {}
    for layer, keys in lengths.items():
        missing = [key for key in keys if key not in rows]
        decision: Decision
        if reason := comments.get(layer.name):
            decision = FloatLayer(reason)
        elif missing and source is None:
            decision = FloatLayer("it needs a table")
        elif missing:
            lacks = "no rows for it" if len(missing) == len(keys) else f"no row {missing[0]}"
            decision = FloatLayer(f"the table has {lacks}")
        elif isinstance(layer, Quantizable) and keys:
            decision = _mended(layer, *(rows[key] for key in keys))
        else:
            decision = Int8Layer(tuple(rows[key].scales for key in keys))
        decisions[layer.name] = decision
    plan = make_plan(graph, decisions, keep_blobs, release=release)
    if source is not None:
        _check_fits_weights(source_name(source, "table"), layers, plan)
    return plan


def _check_fits_weights(name: str, layers: list[Layer], plan: Plan) -> None:
    """Refuse a table whose names and lengths fit, but whose scales are for other weights."""
    chosen = plan.int8_layers
    checked = [x for x in calibrated_layers(layers) if x.name in chosen]
    crushed = [x.name for x in checked if _crushed_share(x, chosen[x.name]) > 0.1]
    if len(crushed) > max(len(checked) / 2, 1):
        raise DataError(
            f"{name}: its scales would clip most of the range of the weights in {len(crushed)} of "
            f"{len(checked)} layers, from {crushed[0]} on. Was it made from this very .bin?"
        )


def _crushed_share(layer: Quantizable, decision: Int8Layer) -> float:
    """The share of filters that are clipped far more than any calibration method clips them."""
    widest = layer.weight_scales()[0].astype(np.float64)
    return float(np.mean(decision.weight_scales[0] > _MOST_CLIPPING * widest))


def _lines(source: Readable | None) -> Iterator[tuple[str, str]]:
    if source is not None:
        name = source_name(source, "table")
        for number, line in read_lines(source, "table"):
            yield f"{name}:{number}", line


def _row_lengths(layer: Layer) -> dict[str, int]:
    if not isinstance(layer, Quantizable):
        return {_weight_key(layer, n): len(row) for n, row in enumerate(layer.weight_scales())}
    if not layer.has_stored_weight:
        return {}
    return {_weight_key(layer, 0): len(layer.scale_groups()), layer.name: 1}


def _parse_scales(place: str, key: str, words: list[str], length: int) -> Array:
    scales = []
    for word in words:
        if word.startswith("#"):
            break
        if word != _WINDOWS_NAN and not _NUMBER.fullmatch(word):
            hint = ": write decimals with a point, and spaces between scales" if "," in word else ""
            raise DataError(f"{place}: {word[:40]!r} in the row {key} is not a number{hint}")
        scales.append(math.nan if word == _WINDOWS_NAN else float(word))
        if scales[-1] < 0:
            raise DataError(f"{place}: the row {key} holds the negative scale {word[:40]}")
    if len(scales) != length:
        raise DataError(
            f"{place}: the row {key} has {len(scales)} scales, but its layer takes {length}. "
            "Is the table whole, and for this model?"
        )
    with np.errstate(over="ignore"):
        return np.array(scales, np.float32)


def _mended(layer: Quantizable, weights: _Row, inputs: _Row) -> Decision:
    """Upstream writes inf or nan where it divides by zero, and 0 where six decimals run out."""
    scales, scale = weights.scales, float(inputs.scales[0])
    if not (usable := np.isfinite(scales) & (scales > 0)).all():
        scales = np.where(usable, scales, layer.weight_scales(upstream_weight_limit(layer))[0])
    if math.isnan(scale):
        raise DataError(f"{inputs.place}: the input scale of {layer.name} is NaN; calibrate again")
    if scale == 0:
        return FloatLayer("its input scale in the table is 0")
    return Int8Layer((scales,), input_scale(0) if math.isinf(scale) else scale)
