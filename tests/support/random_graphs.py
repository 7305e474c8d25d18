"""Seeded graphs of mixed layers, which meet the compiler's fusions and layouts in new orders."""

import math
import random

from ncnnq.runtime.execution.reference import run_layer
from ncnnq.runtime.layer import layer_type
from ncnnq.runtime.layers.arithmetic import Binary
from ncnnq.runtime.layers.reduction import Reduce
from support.graphs import fill_weights, graph_of, noise

CHANNELS = [1, 3, 4, 7, 8, 16, 20, 32]
MOST_VALUES = 20_000


class Grower:
    """Each `grow_` method adds layers after the blob `x`, or nothing if its shape does not suit."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = lambda *choices: self.random.choice(choices)
        shape = (self.pick(*CHANNELS), self.random.randint(5, 16), self.random.randint(5, 16))
        self.blobs = {"in": noise(shape, seed)}
        self.layers = []

    def grow(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("grow_")]
        steps += [self.grow_convolution, self.grow_binary] * 3
        while len(self.layers) < count:
            small = [name for name, blob in self.blobs.items() if blob.size <= MOST_VALUES]
            x = self.pick(small[-1], small[-1], self.pick(*small))
            self.pick(*steps)(x, self.blobs[x].shape)
        return graph_of(*self.layers)

    def add(self, type_name, *inputs, outputs=1, **params):
        name = f"{type_name}{len(self.layers)}"
        layer = layer_type(type_name)(
            name, inputs, [f"{name}_{n}" for n in range(outputs)], **params
        )
        fill_weights([layer], len(self.layers))
        results = run_layer(layer, [self.blobs[blob] for blob in inputs])
        self.blobs.update(zip(layer.outputs, results, strict=True))
        self.layers.append(layer)
        return layer.outputs[0]

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def divisor(self, number):
        return self.pick(*(n for n in range(1, number + 1) if number % n == 0))

    def partner(self, suits):
        return self.pick(*(name for name, blob in self.blobs.items() if suits(blob.shape)))

    def grow_convolution(self, x, shape):
        if len(shape) != 3 or shape[0] > 64:
            return
        kind = self.pick("Convolution", "Convolution", "Convolution", "Deconvolution")
        kernel, group = (
            self.pick(1, 1, 2, 3, 3, 5),
            self.pick(1, 1, shape[0], self.divisor(shape[0])),
        )
        params = {"kernel_w": kernel, "stride_w": self.pick(1, 1, 2), "bias_term": self.pick(0, 1)}
        if kind == "Convolution":
            params["dilation_w"] = self.pick(1, 1, 1, 2)
            extent = params["dilation_w"] * (kernel - 1) + 1
            params["pad_left"] = self.pick(extent // 2, 0 if extent <= min(shape[1:]) else extent)
        if group > 1:
            kind, params["group"] = f"{kind}DepthWise", group
        count = self.pick(*CHANNELS) if group == 1 else self.pick(shape[0], 2 * group)
        params |= {"num_output": count, "weight_data_size": count * shape[0] // group * kernel**2}
        self.add(kind, x, activation_type=self.pick(0, 0, 1, 4), **params)

    def grow_inner_product(self, x, shape):
        count = self.pick(*CHANNELS)
        if (width := shape[1] if len(shape) == 2 and shape[0] > 1 else math.prod(shape)) < 600:
            self.add(
                "InnerProduct", x, num_output=count, weight_data_size=count * width, bias_term=1
            )

    def grow_pooling(self, x, shape):
        if len(shape) == 3 and min(shape[1:]) >= 3:
            window = {"kernel_w": 3, "stride_w": self.pick(1, 2), "pad_left": self.pick(0, 1)}
            adaptive = {"adaptive_pooling": 1, "out_w": self.pick(1, 2, 3)}
            params = self.pick(window, window, adaptive, {"global_pooling": 1})
            self.add("Pooling", x, pooling_type=self.pick(0, 1), pad_mode=self.pick(0, 1), **params)

    def grow_activation(self, x, shape):
        self.add(self.pick("ReLU", "Swish", "HardSwish", "Sigmoid", "GELU", "TanH", "ELU"), x)

    def grow_per_channel(self, x, shape):
        kind, size = self.pick(
            ("PReLU", "num_slope"), ("BatchNorm", "channels"), ("Scale", "scale_data_size")
        )
        self.add(kind, x, **{size: shape[0]})

    def grow_norm(self, x, shape):
        self.pick(
            lambda: self.add("LayerNorm", x, affine_size=shape[-1], eps=0.1),
            lambda: self.add(
                "GroupNorm", x, channels=shape[0], group=self.divisor(shape[0]), eps=0.1
            ),
            lambda: self.add("Softmax", x, axis=self.axis(shape), fixbug0=1),
        )()

    def grow_reduction(self, x, shape):
        params = {"operation": self.pick(Reduce.MEAN, Reduce.MAX), "keepdims": self.pick(0, 1, 1)}
        axes = sorted({self.axis(shape), self.axis(shape)})
        self.add("Reduction", x, reduce_all=0, axes=axes, fixbug0=1, **params)

    def grow_binary(self, x, shape):
        def broadcasts(other):
            pairs = zip(other, shape, strict=False)
            return len(other) <= len(shape) and all(m in (1, n) for m, n in pairs)

        operands = self.random.sample([x, self.partner(broadcasts)], 2)
        self.add("BinaryOp", *operands, op_type=self.pick(Binary.ADD, Binary.MUL, Binary.MAX))

    def grow_concat(self, x, shape):
        axis = self.pick(0, self.axis(shape))

        def fits(other):
            return len(other) == len(shape) and (*other[:axis], 0, *other[axis + 1 :]) == rest

        rest = (*shape[:axis], 0, *shape[axis + 1 :])
        self.add("Concat", x, *(self.partner(fits) for _ in range(self.pick(1, 2))), axis=axis)

    def grow_part(self, x, shape):
        axis = self.pick(0, self.axis(shape))
        if shape[axis] > 1:
            cut = self.pick(shape[axis] // 2, self.random.randrange(1, shape[axis]))
            self.pick(
                lambda: self.add("Slice", x, outputs=2, axis=axis, slices=(cut, -233)),
                lambda: self.add("Crop", x, starts=(cut,), ends=(-233,), axes=(axis,)),
            )()

    def grow_padding(self, x, shape):
        if len(shape) > 1 and min(shape[-2:]) > 2:
            pads = {side: self.pick(0, 1, 2) for side in ("top", "bottom", "left", "right")}
            self.add("Padding", x, type=self.pick(0, 0, 1, 2), value=self.pick(0.0, 0.5), **pads)

    def grow_reshape(self, x, shape):
        sizes, left = {}, math.prod(shape)
        for letter in self.pick("", "h", "ch", "ch", "cdh"):
            sizes[letter] = self.pick(math.gcd(left, self.pick(*shape)), self.divisor(left))
            left //= sizes[letter]
        self.add("Reshape", x, w=left, **sizes)

    def grow_permute(self, x, shape):
        self.add("Permute", x, order_type=self.random.randrange(math.factorial(len(shape))))

    def grow_interp(self, x, shape):
        if len(shape) == 3 and min(shape[1:]) >= 4:
            scale = self.pick(0.5, 2.0, 2.0)
            self.add(
                "Interp", x, resize_type=self.pick(1, 2, 3), height_scale=scale, width_scale=scale
            )

    def grow_shuffle(self, x, shape):
        if len(shape) == 3:
            self.pick(
                lambda: self.add("ShuffleChannel", x, group=self.divisor(shape[0])),
                lambda: self.add("PixelShuffle", x, upscale_factor=1 if shape[0] % 4 else 2),
                lambda: self.add("Reorg", x, stride=min(2, *shape[1:]), mode=self.pick(0, 1)),
            )()
