"""The `ncnn` wheel behind Net's interface, to score and time models as users' apps run them."""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..formats import encode_ncnn
from ..graph import Graph
from ..layer import Array, Layer
from ..layers.blocks import in_layout
from ..layers.shuffles import YoloV5Focus
from ..shapes import id_blobs
from .reference import run_layer

# Phones' 16-bit floats are off, so that a result does not depend on the CPU.
FULL_PRECISION = dict.fromkeys(
    ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage"), False
)
_CHILD = Path(__file__).with_name("ncnn_child.py")


class Python(NamedTuple):
    """The command that starts a Python which has the wheel, and what it adds to the environment."""

    command: Sequence[str] = (sys.executable,)
    environment: Mapping[str, str] = {}


class StockNet:
    """ncnn runs in child processes, one for each thread that calls at the same time.

    `options` are those of ncnn's `Net.opt`; any that it leaves out keep ncnn's defaults. `files`
    are the bytes of the graph's .param and .bin, where those very bytes are to be run.
    """

    def __init__(
        self,
        graph: Graph,
        threads: int = 1,
        options: Mapping[str, bool] = FULL_PRECISION,
        files: tuple[bytes, bytes] | None = None,
        python: Python | None = None,
    ) -> None:
        self.output_names, self._python = graph.output_names, python or Python()
        self._options = {"use_vulkan_compute": False, "num_threads": threads, **options}
        self._ids = id_blobs(graph)
        self._order = {blob: index for index, blob in enumerate(graph.blob_names)}
        self._custom = [layer for layer in graph if _is_custom(layer)]
        if layer := missing_layer(graph):
            raise layer.error(
                "stock ncnn lacks this type, and NumPy can stand in only for a layer "
                "with one input, one output and no weights"
            )
        self._folder = Path(tempfile.mkdtemp(prefix="ncnnq-"))
        self._children: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(self, _clean_up, self._children, self._folder)
        # No wheel reads the layout of blocks that has tags.
        param, weights = files or encode_ncnn(Graph(in_layout(x, tagged=False) for x in graph))
        (self._folder / "model.param").write_bytes(param)
        (self._folder / "model.bin").write_bytes(weights)
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._idle.put(self._start())

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Iterable[str] | None = None,
        carry: Mapping[str, str] | None = None,
    ) -> dict[str, Array]:
        """`carry` maps inputs to the blobs that they take in the next run, unless it feeds them.

        That holds for a net which only one thread has used.
        """
        names = list(self.output_names if outputs is None else outputs)
        arrays, _ = self._request(inputs, names, names, dict(carry or {}))
        return dict(zip(names, map(_unpack, arrays), strict=True))

    def time(self, inputs: Mapping[str, Array]) -> float:
        """The seconds of one run, as ncnn's own process measures them."""
        return self._request(inputs, self.output_names, [], {})[1]

    def _request(
        self,
        inputs: Mapping[str, Array],
        outputs: list[str],
        wanted: list[str],
        carry: dict[str, str],
    ) -> Any:
        # ncnn frees inner blobs on its way, so they are fetched in running order.
        outputs = sorted({*outputs, *carry.values()}, key=lambda name: self._order.get(name, 0))
        arrays = {
            name: _pack(np.asarray(x, np.int32 if name in self._ids else np.float32))
            for name, x in inputs.items()
        }
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._start()
        reply = self._exchange(child, (arrays, outputs, wanted, carry))
        while reply[0] == "compute":
            (result,) = run_layer(self._custom[reply[1]], [_unpack(reply[2])])
            reply = self._exchange(child, _pack(result))
        self._idle.put(child)
        return reply[1:]

    def _start(self) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("ab") as log:
            child = subprocess.Popen(
                [*self._python.command, "-P", str(_CHILD)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                env=os.environ | self._python.environment,
            )
        self._children.append(child)
        self._exchange(child, None)
        self._exchange(child, (self._options, {layer.type_name for layer in self._custom}))
        return child

    def _exchange(self, child: subprocess.Popen[bytes], message: object) -> Any:
        assert child.stdin and child.stdout
        try:
            if message is not None:
                pickle.dump(message, child.stdin)
                child.stdin.flush()
            reply = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            reply = "failed", f"crashes (status {child.wait()})"
        if reply[0] != "failed":
            return reply
        said = (self._folder / "log").read_text(errors="replace").strip().splitlines()
        raise ModelError(": ".join([f"stock ncnn {reply[1]}", *said[-1:]]))


def _pack(array: Array) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.tobytes()


def _unpack(packed: tuple[tuple[int, ...], bytes]) -> Array:
    shape, data = packed
    is_int8 = len(data) == np.prod(shape) and len(data) > 0
    return np.frombuffer(bytearray(data), np.int8 if is_int8 else np.float32).reshape(shape)


def _clean_up(children: Iterable[subprocess.Popen[bytes]], folder: Path) -> None:
    for child in children:
        child.kill()
        # This closes the pipes, and waits.
        with suppress(OSError), child:
            pass
    shutil.rmtree(folder, ignore_errors=True)


def missing_layer(graph: Graph) -> Layer | None:
    """A custom layer that keeps the wheel from running the model."""
    custom = filter(_is_custom, graph)
    return next((x for x in custom if x.weights or (len(x.inputs), len(x.outputs)) != (1, 1)), None)


def _is_custom(layer: Layer) -> bool:
    package = YoloV5Focus.__module__.rpartition(".")[0]
    return isinstance(layer, YoloV5Focus) or not type(layer).__module__.startswith(package)
