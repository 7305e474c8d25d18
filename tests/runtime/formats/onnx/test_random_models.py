"""Seeded chains of layout operators, which the builder keeps as views for as long as it can."""

import math

import numpy as np
import pytest

from support.onnx_models import check_import, parse


class Chain:
    """A growing model. `y` follows its newest tensor in NumPy, for the shape's sake."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shape = (1, *self.rng.choice([1, 2, 3, 4, 6, 8, 16], self.rng.integers(1, 5)).tolist())
        self.y, self.name = np.zeros(self.shape), "x"
        self.lines, self.constants = [], {}

    def add(self, head, y, *inputs):
        names = [self.name]
        for item in inputs:
            if not isinstance(item, str):
                self.constants[f"c{len(self.constants)}"] = item
                item = f"c{len(self.constants) - 1}"
            names.append(item)
        self.y, self.name = np.asarray(y), f"t{len(self.lines)}"
        self.lines.append(f"{self.name} = {head}({', '.join(names)})")

    def number(self, low, high):
        return int(self.rng.integers(low, high))

    def axis(self):
        return self.number(0, self.y.ndim)

    def transpose(self):
        order = self.rng.permutation(self.y.ndim).tolist()
        self.add(f"Transpose<perm={order}>", self.y.transpose(order))

    def reshape(self):
        shape = list(self.y.shape)
        axis = self.axis()
        if len(shape) > 5 or (axis and self.rng.random() < 0.4):
            axis = axis or 1
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
        else:
            factor = int(self.rng.choice([n for n in (1, 2, 3, 4) if shape[axis] % n == 0]))
            shape[axis : axis + 1] = self.rng.permutation([factor, shape[axis] // factor]).tolist()
        self.add("Reshape", self.y.reshape(shape), shape)

    def slice(self):
        axis, step = self.axis(), int(self.rng.choice([1, 1, 2, 3, -1, -2]))
        start, stop = self.number(0, self.y.shape[axis]), 999 * int(np.sign(step))
        y = self.y[(slice(None),) * axis + (slice(start, stop, step),)]
        self.add("Slice", y, [start], [stop], [axis], [step])

    def gather(self):
        axis = self.axis()
        indices = self.rng.integers(-self.y.shape[axis], self.y.shape[axis], 3).tolist()
        indices = indices[0] if self.y.ndim > 1 and self.rng.random() < 0.5 else indices
        self.add(f"Gather<axis={axis}>", self.y.take(indices, axis), indices)

    def concat(self):
        axis, other = self.axis(), self.name
        self.add("Tanh", self.y)
        self.add(f"Concat<axis={axis}>", np.concatenate([self.y] * 2, axis), other)

    def pad(self):
        axis, mode = self.axis(), self.rng.choice(["constant", "edge", "reflect"])
        pads = [0] * 2 * self.y.ndim
        pads[axis], pads[axis + self.y.ndim] = (self.number(0, self.y.shape[axis]) for _ in "ab")
        y = np.pad(self.y, np.reshape(pads, (2, -1)).T)
        self.add(f'Pad<mode="{mode}">', y, pads)

    def arithmetic(self):
        shape = [size if self.rng.random() < 0.4 else 1 for size in self.y.shape]
        constant = self.rng.uniform(0.5, 2, shape).astype(np.float32)
        self.add(self.rng.choice(["Add", "Mul", "Sub", "Div", "PRelu"]), self.y, constant)

    def reduce(self):
        axes, y, whole = sorted({self.axis(), self.axis()}), self.y, self.name
        kind = self.rng.choice(["Mean", "Max", "L2"])
        self.add(f"Reduce{kind}<axes={axes}>", y.sum(tuple(axes), keepdims=True))
        if self.rng.random() < 0.7:
            self.add("Mul", y, whole)

    def softmax(self):
        self.add(f"Softmax<axis={self.axis()}>", self.y)

    def linear(self):
        size = int(self.rng.choice([3, 8]))
        self.add("MatMul", np.zeros((*self.y.shape[:-1], size)), (self.y.shape[-1], size))

    def model(self):
        steps = [self.transpose, self.reshape] * 3 + [self.slice, self.gather, self.concat]
        steps += [self.pad, self.arithmetic, self.reduce, self.softmax, self.linear]
        while len(self.lines) < 8 and self.y.size < 50_000:
            steps[self.number(0, len(steps))]()
        final = [1, math.prod(self.y.shape[:-3]), *self.y.shape[-3:]]
        self.add("Reshape", self.y.reshape(final), final)
        signature = f"(float{list(self.shape)} x) => (float {self.name})"
        return parse(signature, "\n".join(self.lines), **self.constants)


@pytest.mark.parametrize("seed", [*range(150), 826, 2453])
def test_a_random_chain_matches_onnxruntime(seed):
    check_import(Chain(seed).model())
