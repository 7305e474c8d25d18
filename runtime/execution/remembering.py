"""Running no sample twice through one model."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from ..layer import Array
from ..net import Net
from .ncnn_wheel import StockNet

_MOST_BYTES = 2**27


class RememberingNet:
    """A model that keeps its first results, by the content of their inputs."""

    def __init__(self, net: Net | StockNet) -> None:
        self.net, self._bytes = net, 0
        self._results: dict[bytes, dict[str, Array]] = {}

    def run(self, inputs: Mapping[str, Array], outputs: Iterable[str]) -> dict[str, Array]:
        digest, names = hashlib.sha256(), list(outputs)
        for name, array in sorted(inputs.items()):
            digest.update(f"{name}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        known = self._results.get(digest.digest(), {})
        if not known.keys() >= set(names):
            known = self.net.run(inputs, names)
            if self._bytes >= _MOST_BYTES:
                return known
            self._results[digest.digest()] = known
            self._bytes += sum(array.nbytes for array in known.values())
        # The caller may change its arrays.
        return {name: known[name].copy(order="K") for name in names}
