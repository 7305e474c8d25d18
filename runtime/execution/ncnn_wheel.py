"""The `ncnn` wheel behind Net's interface, to score and time models as users' apps run them."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelError, NcnnqError
from ..formats import write_ncnn
from ..graph import Graph
from ..layer import Array, Layer
from ..layers.blocks import in_layout
from ..layers.shuffles import YoloV5Focus
from .reference import run_layer

# Phones' 16-bit floats are off, so that a result does not depend on the CPU.
FULL_PRECISION = dict.fromkeys(
    ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage"), False
)


class StockNet:
    """`options` are those of ncnn's `Net.opt`; any that it leaves out keep ncnn's defaults."""

    def __init__(
        self, graph: Graph, threads: int = 1, options: Mapping[str, bool] = FULL_PRECISION
    ) -> None:
        try:
            import ncnn
        except ImportError:
            raise NcnnqError("this needs stock ncnn: pip install ncnn") from None
        self._ncnn: Any = ncnn
        self.output_names = graph.output_names
        self._net = ncnn.Net()
        for name, value in {"use_vulkan_compute": False, "num_threads": threads, **options}.items():
            setattr(self._net.opt, name, value)
        # The wheel does not own the layers that Python makes for it.
        self._custom: list[Any] = []
        for kind in dict.fromkeys(type(layer) for layer in graph if _is_custom(layer)):
            self._register([layer for layer in graph if type(layer) is kind])
        with tempfile.TemporaryDirectory() as folder:
            param, weights = Path(folder, "model.param"), Path(folder, "model.bin")
            # No wheel reads the layout with tags.
            write_ncnn(Graph(in_layout(x, tagged=False) for x in graph), param, weights)
            if self._net.load_param(str(param)) or self._net.load_model(str(weights)):
                raise ModelError("stock ncnn cannot load the model")

    def _register(self, layers: list[Layer]) -> None:
        """Let the wheel call the NumPy reference of these layers, which are all of one type."""
        ncnn, pending = self._ncnn, iter(layers)
        for layer in layers:
            if layer.weights or (len(layer.inputs), len(layer.outputs)) != (1, 1):
                raise layer.error(
                    "stock ncnn lacks this type, and NumPy can stand in only for a layer "
                    "with one input, one output and no weights"
                )

        def create() -> Any:
            layer = next(pending)

            def forward(_: Any, bottom: Any, top: Any, options: Any) -> int:
                result = np.ascontiguousarray(run_layer(layer, [np.array(bottom)])[0])
                top.clone_from(ncnn.Mat(result), options.blob_allocator)
                return 0

            self._custom.append(type(layer.type_name, (ncnn.Layer,), {"forward": forward})())
            self._custom[-1].one_blob_only = True
            return self._custom[-1]

        self._net.register_custom_layer(layers[0].type_name, create, lambda _: None)

    def run(
        self, inputs: Mapping[str, Array], outputs: Iterable[str] | None = None
    ) -> dict[str, Array]:
        results = {}
        with self._net.create_extractor() as extractor:
            for name, value in inputs.items():
                # A Mat only points at the array, and ncnn wants memory that it has aligned.
                array = np.ascontiguousarray(value, np.float32)
                extractor.input(name, self._ncnn.Mat(array).clone())
            for name in self.output_names if outputs is None else outputs:
                status, mat = extractor.extract(name)
                if status:
                    raise ModelError(f"stock ncnn cannot compute {name}")
                results[name] = np.zeros(0, np.float32) if mat.empty() else np.asarray(mat)
        return results


def _is_custom(layer: Layer) -> bool:
    package = YoloV5Focus.__module__.rpartition(".")[0]
    return isinstance(layer, YoloV5Focus) or not type(layer).__module__.startswith(package)
