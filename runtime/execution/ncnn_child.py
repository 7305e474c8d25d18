"""The program that runs stock ncnn for `StockNet`, so that a crash ends only this process.

It needs nothing but the wheel, not even NumPy, so it also runs in the bare Python of an emulator.
Pickles come in on stdin and go out on stdout. An array is its shape and its bytes.
"""

import os
import pickle
import sys
import time
from typing import Any

import ncnn

Packed = tuple[tuple[int, ...], bytes]


def to_mat(array: Packed) -> Any:
    shape, data = array
    if not data:
        return ncnn.Mat()
    # A Mat only points at the values, which must outlive the copy that ncnn has aligned.
    values = memoryview(bytearray(data)).cast("f", shape)
    return ncnn.Mat(values).clone()


def from_mat(mat: Any) -> Packed:
    return ((0,), b"") if mat.empty() else (memoryview(mat).shape or (), memoryview(mat).tobytes())


class Server:
    def __init__(self) -> None:
        # Whatever ncnn prints must not get between the pickles.
        self.replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self.net = ncnn.Net()
        # The wheel does not own the layers that Python makes for it.
        self.custom_layers: list[Any] = []
        # They stay Mats, since a KV cache has a layout of ncnn's own.
        self.states: dict[str, Any] = {}

    def ask(self, *message: object) -> Any:
        pickle.dump(message, self.replies)
        self.replies.flush()
        return pickle.load(sys.stdin.buffer)

    def register(self, type_name: str) -> None:
        """Let the parent compute the layers of a type that ncnn lacks."""

        def create() -> Any:
            index = len(self.custom_layers)

            def forward(_: Any, bottom: Any, top: Any, options: Any) -> int:
                result = to_mat(self.ask("compute", index, from_mat(bottom)))
                top.clone_from(result, options.blob_allocator)
                return 0

            self.custom_layers.append(type(type_name, (ncnn.Layer,), {"forward": forward})())
            self.custom_layers[-1].one_blob_only = True
            return self.custom_layers[-1]

        self.net.register_custom_layer(type_name, create, lambda _: None)

    def run(
        self,
        inputs: dict[str, Packed],
        outputs: list[str],
        wanted: list[str],
        carry: dict[str, str],
    ) -> tuple[Any, ...]:
        mats = self.states | {name: to_mat(array) for name, array in inputs.items()}
        started, results = time.perf_counter(), dict[str, Any]()
        extractor = self.net.create_extractor()
        for name, mat in mats.items():
            extractor.input(name, mat)
        for name in outputs:
            # The form that returns a Mat copies it, which ruins the layout of a KV cache.
            if extractor.extract(name, results.setdefault(name, ncnn.Mat())):
                return "failed", f"cannot compute {name}"
        seconds = time.perf_counter() - started
        self.states = {name: results[blob] for name, blob in carry.items()}
        return "done", [from_mat(results[name]) for name in wanted], seconds

    def serve(self) -> None:
        options, custom_types = self.ask("started")
        for name, value in options.items():
            setattr(self.net.opt, name, value)
        for name in custom_types:
            self.register(name)
        if self.net.load_param("model.param") or self.net.load_model("model.bin"):
            self.ask("failed", "cannot load the model")
        reply: tuple[Any, ...] = ("loaded",)
        while True:
            reply = self.run(*self.ask(*reply))


if __name__ == "__main__":
    try:
        Server().serve()
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        # Without ncnn's destructors, which crash after a failed load.
        os._exit(0)
