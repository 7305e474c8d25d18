"""The report's charts. They show layers by number, so no text of the user's is drawn."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..record import CurvePoint
from .findings import LayerError

_GREEN = "#17753a"
_BLUE, _ORANGE, _RED, _GREY = "#2f6fb3", "#e08a1e", "#c9302c", "#9aa5b1"
# Above this, a layer is as good as exact, and would only squeeze the others together.
_MOST_DB = 60
_LABELLED_LAYERS = 5
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "grid.color": "#e6e9ed",
    "svg.hashsalt": "ncnnq",
}


def network_chart(layers: Sequence[LayerError]) -> bytes:
    """An SVG of each layer's own and accumulated error, above its share of the blame."""
    numbers = np.arange(1, len(layers) + 1)
    own, accumulated, blame = np.array(
        [(x.own_sqnr_db, x.accumulated_sqnr_db, x.blame) for x in layers], float
    ).T
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11.5, 4.6), layout="constrained")
        upper, lower = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        upper.plot(numbers, accumulated.clip(max=_MOST_DB), ".-", ms=3, color=_BLUE)
        upper.plot(numbers, own.clip(max=_MOST_DB), "o", ms=4, color=_ORANGE)
        names = ["accumulated: within the int8 model", "own: given the float model's input"]
        upper.legend(names, frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
        upper.set_ylabel("SQNR (dB)\nhigher is better")
        worst = [i for i in np.argsort(-blame)[:_LABELLED_LAYERS] if blame[i] > blame.max() / 10]
        colours = [_RED if index in worst else _GREY for index in range(len(layers))]
        bars = lower.bar(numbers, blame, color=colours)
        labels = [f"#{index + 1}" if index in worst else "" for index in range(len(layers))]
        lower.bar_label(bars, labels, color=_RED, fontsize=9)
        lower.set(ylabel="share of the\noutputs' noise", xlabel="int8 layer, in running order")
        lower.margins(x=0.01, y=0.2)
        lower.xaxis.set_major_locator(MaxNLocator(20, integer=True, steps=(1, 2, 5, 10)))
        lower.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        for axes in (upper, lower):
            axes.grid(axis="y")
            axes.set_axisbelow(True)
        figure.align_ylabels()
        return _svg(figure)


def curve_charts(curve: Sequence[CurvePoint]) -> Iterator[bytes]:
    """Two SVGs of the trade-off: the expected accuracy against time, and against size."""
    accuracy = np.array([min(point.expected_db, _MOST_DB) for point in curve])
    costs = {
        "estimated time on the target (% of float)": [100 * point.time for point in curve],
        "size of the weights (MB)": [point.bytes / 1e6 for point in curve],
    }
    marks: list[tuple[str, list[bool], dict[str, Any]]] = [
        ("a choice of layers", [True for _ in curve], {"marker": ".", "color": _BLUE}),
        ("tried: enough", [x.meets is True for x in curve], {"marker": "o", "color": _GREEN}),
        ("tried: too low", [x.meets is False for x in curve], {"marker": "X", "color": _RED}),
        (
            "written",
            [point.chosen for point in curve],
            {"marker": "o", "ms": 15, "mew": 2.5, "mfc": "none", "color": _ORANGE},
        ),
    ]
    for title, values in costs.items():
        with matplotlib.rc_context(_STYLE):
            figure = Figure(figsize=(5.6, 3.4), layout="constrained")
            axes = figure.subplots()
            for label, shown, style in marks:
                if any(shown):
                    axes.plot(np.array(values)[shown], accuracy[shown], ls="", label=label, **style)
            axes.set(xlabel=title, ylabel="expected SQNR (dB)\nhigher is better")
            axes.margins(0.08)
            axes.grid()
            axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
            chart = _svg(figure)
        yield chart


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def histogram_range(layer: LayerError) -> float:
    return max(layer.peak, layer.threshold or 0) or 1


def histogram_charts(layers: Sequence[LayerError]) -> Iterator[bytes]:
    """A PNG for each layer. One figure serves all, as making a figure takes most of the time."""
    figure = Figure(figsize=(4.4, 1.1), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.set(xlim=(0, 1.01), ylim=(0, 1.02))
    beyond = axes.axvspan(0, 2, color=_RED, alpha=0.1, linewidth=0)
    bars = axes.stairs([0], [0, 1], fill=True, color=_BLUE, antialiased=False)
    line = axes.axvline(0, color=_RED, linewidth=2.5)
    for layer in layers:
        heights, width = np.log1p(layer.histogram), histogram_range(layer)
        edges = np.linspace(0, layer.peak / width, len(heights) + 1)
        bars.set_data(heights / (heights.max() or 1), edges)
        # Without a threshold, both lie outside the picture.
        cut = layer.threshold / width if layer.threshold else 2
        beyond.set_x(cut)
        line.set_xdata([cut, cut])
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", metadata={"Software": None})
        yield buffer.getvalue()
