"""Three lines at the end of a .param that stop an older ncnn from loading what it would misrun.

ncnn passes over a key that it does not know, such as an int8 Gemm's, and then computes garbage. But
it stops at a layer type that it does not know. So the guard holds a layer of a type that came with
the same release. Nothing reads it, so it never runs, and it adds no input or output.
"""

from ..compatibility.remedies import layer_release
from ..compatibility.rule import Context
from ..graph import Graph

PREFIX = "needs_ncnn_"
BLOBS = 2
# By release, a type that was new in it, with parameters for which it loads no weights.
_MARKERS = {20240820: ("RMSNorm", "2=0"), 20241226: ("Spectrogram", "0=4")}


def guard_lines(graph: Graph) -> list[str]:
    if not (int8 := [x for x in graph if x.is_int8 and not x.needs_calibration]):
        return []
    context = Context(graph)
    needed = max(layer_release(layer, context) for layer in int8)
    release = max(release for release in _MARKERS if release <= needed)
    (kind, params), name = _MARKERS[release], f"{PREFIX}{release}"
    return [
        f"Noop {name}_start 0 1 {name}_in 31=16",
        f"{kind} {name} 1 1 {name}_in {name}_out {params} 31=16",
        f"Noop {name}_end 1 0 {name}_out 31=16",
    ]


def is_guard(line: str) -> bool:
    return any(name.startswith(PREFIX) for name in line.split()[1:2])
