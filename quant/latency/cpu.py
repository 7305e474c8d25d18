"""The work that stock ncnn does on a CPU for a layer of any type."""

import math
from collections.abc import Sequence

from ...runtime.layer import Layer, Shape
from ...runtime.layers.attention import Attention, MultiHeadAttention
from ...runtime.layers.convolution import Convolution, InnerProduct
from ...runtime.layers.convolution_nd import Convolution1D
from ...runtime.layers.deconvolution import Deconvolution
from ...runtime.layers.elementwise import Elementwise
from ...runtime.layers.interp import Interp
from ...runtime.layers.matrix import Gemm, MatMul
from ...runtime.layers.pooling import Pooling
from ...runtime.layers.recurrent import Recurrent
from .convolution import count_convolution
from .work import Cpu, Work, precision, weight_count

# These hand a blob on without touching its values.
FREE_LAYERS = {"Input", "Split", "Noop", "MemoryData", "Dropout", "Squeeze", "ExpandDims"}
# Layers whose cost goes by the number of values, and those where the pack matters too.
_FLAT_LAYERS = {
    *("ReLU", "Clip", "Sigmoid", "Swish", "Mish", "HardSigmoid", "HardSwish", "TanH"),
    *("GELU", "BinaryOp", "Softmax", "LayerNorm", "InstanceNorm", "PixelShuffle"),
}
_PACKED_LAYERS = {
    *("BatchNorm", "Scale", "PReLU", "Crop", "Padding", "ShuffleChannel", "Permute", "Reshape"),
}
_COSTS_LIKE = {
    "Eltwise": "BinaryOp",
    "Bias": "Scale",
    "RMSNorm": "LayerNorm",
    "GroupNorm": "InstanceNorm",
    "Flatten": "Reshape",
}
_NEAREST = 1


def count_work(
    cpu: Cpu, layer: Layer, inputs: Sequence[Shape], output: Shape, takes_int8: bool
) -> Work:
    """It includes bringing the output to the pack and type that a following layer expects."""
    work = Work()
    if layer.type_name in FREE_LAYERS or not inputs:
        return work
    work.add("layer", calls=1)
    if isinstance(layer, Convolution) and layer.has_stored_weight:
        count_convolution(work, cpu, layer, inputs[0], output, takes_int8)
    elif products := layer.multiply_adds(inputs, output):
        work.weight_bytes = weight_count(layer) * (1 if layer.is_int8 else cpu.float_bytes)
        _count_products(work, cpu, layer, inputs, output, products)
    else:
        _count_values(work, cpu, layer, inputs, output)
    return work


def _count_products(
    work: Work, cpu: Cpu, layer: Layer, inputs: Sequence[Shape], output: Shape, products: int
) -> None:
    kind, read, written = precision(layer), sum(map(math.prod, inputs)), math.prod(output)
    if isinstance(layer, InnerProduct):
        rows = written // layer.num_output
        if rows == 1:
            kernel = f"matrix_vector_{kind}_to{cpu.pack(written)}"
        else:
            kernel = f"inner_product_{kind}_by{cpu.pack(rows)}"
        work.add(kernel, products=products)
        work.add(f"inner_product_{kind}", calls=1, inputs=read, outputs=written)
        work.add_inline_activation(layer.activation, written, cpu.pack(layer.num_output))
    elif isinstance(layer, Gemm | MatMul):
        # The int8 form finds its inputs' scales at run time, so each input costs two passes.
        rows = math.prod(output[:-1])
        work.add_matrix_product(f"matmul_{kind}", rows, output[-1], products // written, cpu.lanes)
        work.add(f"matmul_{kind}", calls=1, inputs=read, outputs=written)
    elif isinstance(layer, Attention):
        heads = layer.num_heads if isinstance(layer, MultiHeadAttention) else inputs[0][0]
        keys = inputs[min(1, layer.source_count - 1)][-2]
        scores = heads * output[-2] * keys
        work.add(f"attention_{kind}", products=products, scores=scores, values=written, heads=heads)
        work.add(f"attention_{kind}", weights=weight_count(layer))
    elif isinstance(layer, Recurrent):
        work.add(f"{layer.type_name}_{kind}", products=products, values=written)
        work.add(f"recurrent_{kind}", calls=1, steps=output[0], inputs=read)
    elif type(layer) is Deconvolution and layer.has_stored_weight:
        taps = products // layer.num_input
        work.add("deconvolution", products=products, inputs=read)
        work.add(f"deconvolution_to{cpu.pack(output[0])}", taps=taps, values=written)
        work.add_activation_pass(layer.activation, written)
    elif type(layer) is Convolution1D:
        work.add(f"convolution1d_to{cpu.pack(output[0])}", products=products)
        work.add("convolution1d", values=written)
    else:
        work.add("plain_loops", products=products)


def _count_values(
    work: Work, cpu: Cpu, layer: Layer, inputs: Sequence[Shape], output: Shape
) -> None:
    name = _COSTS_LIKE.get(layer.type_name, layer.type_name)
    read, written = math.prod(inputs[0]), math.prod(output)
    pack = cpu.pack(inputs[0][0] if inputs[0] else 1)
    if name in _FLAT_LAYERS:
        work.add(name, layers=1, values=written)
    elif name in _PACKED_LAYERS:
        work.add(f"{name}_by{pack}", values=written)
        work.add(name, layers=1, channels=inputs[0][0])
    elif name in ("Concat", "Slice"):
        packs = {cpu.pack(shape[0]) for shape in (*inputs, output)}
        kernel = "copy" if len(packs) == 1 else "copy_between_packs"
        work.add(kernel, values=max(read, written))
    elif isinstance(layer, Pooling):
        work.add("pooling", calls=1)
        if layer.global_pooling or layer.adaptive_pooling:
            work.add(f"global_pooling_by{pack}", values=read)
        else:
            work.add(f"pooling_by{pack}", taps=written * layer.kernel_w * layer.kernel_h)
    elif isinstance(layer, Interp):
        kernel = "nearest" if layer.resize_type == _NEAREST else "bilinear"
        work.add(f"{kernel}_by{pack}", values=written)
    elif isinstance(layer, Elementwise):
        work.add("TanH", values=written)
    elif name == "Embed":
        work.add("copy", values=written)
    else:
        # Most other types have only a portable loop, over unpacked float32.
        work.add("plain_loops", calls=1, values=max(read, written))
