"""From a graph to an object file and its header."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from ..graph import Graph
from ..layer import Shape
from ..layers.axes import MAX_RANK
from ..preprocess import Preprocessing, check_size
from . import pixels
from .image import Image
from .instance import MOST_THREADS, Interface, Status, add_instance_functions
from .module import Module
from .platforms import find_platform
from .tracing import trace_model

# Words that the header cannot take as the name of its type: C's and C++'s that a file is likely
# to be called, and those whose functions would be the C library's.
_RESERVED = re.compile(
    r"auto|bool|char|class|const|default|double|export|float|int|long|new|private|public|short"
    r"|signed|static|struct|switch|template|this|unsigned|void|main|pthread(_\w*)?"
)


class CompiledModel(NamedTuple):
    object_file: bytes
    header: str
    platform: str
    instruction_sets: list[str]


def compile_model(
    graph: Graph,
    shapes: Sequence[Mapping[str, Shape]],
    prefix: str = "net",
    *,
    platform: str | None = None,
    instruction_sets: Sequence[str] = (),
    outputs: Sequence[str] | None = None,
    preprocessing: Mapping[str, Preprocessing] | None = None,
) -> CompiledModel:
    """Compile the graph for each of `shapes`, which give each input's (c, h, w) or the like.

    The inputs in `preprocessing` can be given as pixels too.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix) or _RESERVED.fullmatch(prefix):
        raise DataError(f"{prefix!r} cannot be a name in C: choose another, such as net")
    chosen = find_platform(platform)
    targets = chosen.targets(instruction_sets)
    inputs, outputs = graph.input_names, list(outputs or graph.output_names)
    _check_shapes(inputs, shapes)
    by_input = [[tuple(each[name]) for each in shapes] for name in inputs]
    images = {
        inputs.index(name): _image_settings(name, settings, by_input[inputs.index(name)])
        for name, settings in (preprocessing or {}).items()
    }
    traces = [trace_model(graph, {n: tuple(each[n]) for n in inputs}, outputs) for each in shapes]

    image = Image()
    variants = [image.add_variant(traces, target) for target in targets]
    scratch_bytes = max((pixels.scratch_bytes(by_input[index]) for index in images), default=0)
    interface = Interface(prefix, len(inputs), len(outputs), len(shapes), scratch_bytes)
    module = Module(chosen)
    module.add_bytes("ncnnq.data", image.data)
    module.add_kernels("ncnnq.kernels", [(kernel, target) for _, kernel, target in image.kernels])
    add_instance_functions(module, interface, targets, variants)
    if images:
        pixels.add_pixel_functions(module, interface, images, by_input)

    names = [target.name for target in targets]
    header = _header(
        net=prefix,
        NET=prefix.upper(),
        platform=chosen.name,
        instruction_sets=names,
        inputs=[zip(inputs, (x.shape for x in t.sources), strict=True) for t in traces],
        outputs=[zip(outputs, (x.layout.shape for x in t.outputs), strict=True) for t in traces],
        interface=interface,
        images=images,
    )
    return CompiledModel(module.object_file(), header, chosen.name, names)


def _check_shapes(inputs: Sequence[str], shapes: Sequence[Mapping[str, Shape]]) -> None:
    if not inputs or not shapes:
        raise DataError("a model needs an input, and a shape for it, to be compiled")
    for each in shapes:
        for name in inputs:
            shape = each.get(name, ())
            if not 1 <= len(shape) <= MAX_RANK or min(shape) < 1:
                raise DataError(
                    f"the input {name} needs a fixed size: give it as --shape {name}=W,H,C"
                )
            check_size(shape)


def _image_settings(name: str, settings: Preprocessing, shapes: Sequence[Shape]) -> Preprocessing:
    if {len(shape) for shape in shapes} != {3} or len({shape[0] for shape in shapes}) > 1:
        raise DataError(f"the input {name} takes pictures, so each shape is w,h,c with the same c")
    return pixels.for_shape(settings, shapes[0])


def _c_string(text: str) -> str:
    """A blob's name may hold anything: quotes, trigraphs, or bytes that are not ASCII."""
    escaped = re.sub(rb"[^\w ./:-]", lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _header(**values: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"c_string": _c_string, "product": math.prod}
    template = Path(__file__).with_name("header.jinja").read_text("utf-8")
    return environment.from_string(template).render(
        statuses=Status,
        formats=pixels.FORMATS,
        longest_side=pixels.LONGEST_SIDE,
        most_threads=MOST_THREADS,
        **values,
    )
