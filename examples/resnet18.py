"""Build ResNet-18 as an ncnn graph from timm's weights, without torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ncnnq.runtime import Graph, Layer
from ncnnq.runtime.layer import Array
from ncnnq.runtime.layers.activations import Activation
from ncnnq.runtime.layers.arithmetic import Binary, BinaryOp
from ncnnq.runtime.layers.convolution import Convolution, InnerProduct
from ncnnq.runtime.layers.elementwise import ReLU
from ncnnq.runtime.layers.pooling import Pooling
from ncnnq.runtime.layers.wiring import Input

BATCH_NORM_EPSILON = 1e-5


def build_resnet18(tensors: Mapping[str, Array]) -> Graph:
    """The network from `in0` to `out0`, given its state dict."""
    graph = Graph([Input("in0", [], ["in0"], w=224, h=224, c=3)])

    def add(kind: type[Layer], name: str, *inputs: str, **settings: Any) -> str:
        graph.append(kind(name, inputs, [name], **settings))
        return name

    def convolution(x: str, name: str, norm: str, stride: int = 1, relu: bool = False) -> str:
        """A convolution with its batch norm folded in."""
        deviation = np.sqrt(tensors[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
        gain = tensors[f"{norm}.weight"] / deviation
        weight = tensors[f"{name}.weight"] * gain[:, None, None, None]
        bias = tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * gain
        return add(
            Convolution,
            name,
            x,
            weights={"weight": weight, "bias": bias},
            num_output=len(weight),
            kernel_w=weight.shape[-1],
            stride_w=stride,
            pad_left=weight.shape[-1] // 2,
            bias_term=1,
            weight_data_size=weight.size,
            activation_type=Activation.RELU if relu else Activation.NONE,
        )

    def block(x: str, name: str) -> str:
        stride = 2 if f"{name}.downsample.0.weight" in tensors else 1
        y = convolution(x, f"{name}.conv1", f"{name}.bn1", stride, relu=True)
        y = convolution(y, f"{name}.conv2", f"{name}.bn2")
        if stride == 2:
            x = convolution(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return add(ReLU, f"{name}.relu", add(BinaryOp, f"{name}.add", y, x, op_type=Binary.ADD))

    x = convolution("in0", "conv1", "bn1", stride=2, relu=True)
    x = add(Pooling, "maxpool", x, kernel_w=3, stride_w=2, pad_left=1, pad_mode=Pooling.VALID)
    for stage in range(1, 5):
        x = block(block(x, f"layer{stage}.0"), f"layer{stage}.1")
    x = add(Pooling, "avgpool", x, pooling_type=Pooling.AVERAGE, global_pooling=1)
    weight, bias = tensors["fc.weight"], tensors["fc.bias"]
    x = add(
        InnerProduct,
        "fc",
        x,
        weights={"weight": weight, "bias": bias},
        num_output=len(weight),
        bias_term=1,
        weight_data_size=weight.size,
    )
    graph.rename_blob(x, "out0")
    return graph
