"""The `ncnn` wheel behind Net's interface, to score and time models as users' apps run them."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import ModelError, NcnnqError
from .formats import write_ncnn
from .graph import Graph
from .layer import Array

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
        with tempfile.TemporaryDirectory() as folder:
            param, weights = Path(folder, "model.param"), Path(folder, "model.bin")
            write_ncnn(graph, param, weights)
            if self._net.load_param(str(param)) or self._net.load_model(str(weights)):
                raise ModelError("stock ncnn cannot load the model. Has it a custom layer?")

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
