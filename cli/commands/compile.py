"""`ncnnq compile`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ...quant.data.input_settings import check_input_names
from ...quant.record import saved_preprocessing
from ...runtime import DataError, Graph
from ...runtime.files import check_outputs, write_atomically
from ...runtime.formats.load import model_files
from ...runtime.layer import Shape
from ...runtime.layers.wiring import Input
from ...runtime.preprocess import Preprocessing
from ..app import note
from ..options.inputs import PreprocessingOptions, parse_shapes


def compile(
    model: Annotated[Path, typer.Argument(help="A .param, .onnx or .pnnx.param; float or int8.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="net.o",
            help="The header goes beside it, and its stem starts the names of the functions.",
        ),
    ],
    inputs: PreprocessingOptions,
    platform: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="linux-x86_64, windows-x86_64, android-x86_64, linux-arm64, android-arm64, "
            "macos-arm64, ios-arm64 or ios-simulator-arm64. Default: this machine's.",
        ),
    ] = None,
    isa: Annotated[
        str,
        typer.Option(
            metavar="NAME,...",
            help="Keep only these instruction sets, such as avx2 or sdot. Default: all.",
            show_default=False,
        ),
    ] = "",
) -> None:
    """Compile a model to an object file and a C header, which need neither ncnn nor Python.

    Give --shape once for each size that the app will use. Size and preprocessing default to what
    `ncnnq quantize` saved beside the model.
    """
    from ...runtime.aot import compile_model

    if output.suffix not in (".o", ".obj"):
        raise DataError(f"{output}: the name of an object file ends in .o or .obj")
    header = output.with_suffix(".h")
    check_outputs([output, header], model_files(model))
    texts = inputs.shape or []
    unsized = replace(inputs, shape=None)
    # An importer may fix the sizes that it is told, so it is told none if they vary.
    sizes_vary = len(parse_shapes(texts)) < len(texts)
    graph = (unsized if sizes_vary else inputs).import_model(model).graph
    saved = saved_preprocessing(model)
    settings = unsized.preprocessing(graph, saved)
    shapes = _shapes(graph, texts, settings)
    pictures = {
        name: item
        for name, item in settings.items()
        # Raw pixels are never assumed: that could be wrong without a sign.
        if name in saved or ((item.mean or item.norm) and len(shapes[0][name]) == 3)
    }
    compiled = compile_model(
        graph,
        shapes,
        re.sub(r"[-. ]", "_", output.stem),
        platform=platform,
        instruction_sets=[name for name in isa.split(",") if name],
        outputs=inputs.part()["outputs"] or None,
        preprocessing=pictures,
    )
    write_atomically({output: compiled.object_file, header: compiled.header.encode()})
    for name, item in pictures.items():
        note(f"input {name}: {replace(item, shape=shapes[0][name][::-1], stride=0).describe()}")
    if not pictures:
        note("no mean or norm is recorded or given, so the header has no call for pixels")
    typer.echo(
        f"wrote {output} ({len(compiled.object_file) / 1e6:.2f} MB) and {header}, "
        f"for {compiled.platform} with {', '.join(compiled.instruction_sets)}"
    )


def _shapes(
    graph: Graph, texts: list[str], settings: Mapping[str, Preprocessing]
) -> list[dict[str, Shape]]:
    """The nth `--shape` of each input makes the nth set. An input with one has it in all."""
    if not graph.input_names:
        raise DataError("the model has no input")
    given: dict[str, list[Shape]] = {}
    for text in texts:
        for name, shape in parse_shapes([text]).items():
            given.setdefault(name or graph.input_names[0], []).append(shape)
    check_input_names(given, graph.input_names)
    for name, item in settings.items():
        layer = graph.producer(name)
        own = item.shape[::-1] if item.shape else layer.shape if isinstance(layer, Input) else None
        shapes = given.get(name) or [own or ()]
        is_picture = item.mean or item.norm or item.pixel
        given[name] = [(item.channels, *x) if is_picture and len(x) == 2 else x for x in shapes]
    count = max(map(len, given.values()))
    for name, shapes in given.items():
        if len(shapes) not in (1, count):
            raise DataError(f"the input {name} has {len(shapes)} shapes, but another has {count}")
    return [{name: x[index % len(x)] for name, x in given.items()} for index in range(count)]
