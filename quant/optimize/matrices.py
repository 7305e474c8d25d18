"""Passes for linear layers on the rows of a matrix, as on the tokens of a transformer."""

import numpy as np

from ...runtime.layer import Array, Layer
from ...runtime.layers.affine import fold_after, fold_before
from ...runtime.layers.convolution import InnerProduct
from ...runtime.layers.matrix import NO_C, Gemm
from ...runtime.layers.normalization import LayerNorm, RMSNorm
from ...runtime.layers.shapes import Reshape
from .activations import then_activation
from .affine import Affine, as_column_affine, fits_fp16
from .editor import Editor
from .folding import fold_weights, is_mild

# The values of `constant_broadcast_type_C` for one number, and for one per column.
_SCALAR_C, _ROW_C = 0, 4
# The first releases in which every build runs a Gemm with a constant B: in float, and in int8.
_GEMM_RELEASE, _INT8_GEMM_RELEASE = 20240410, 20241226


def _as_inner_product(layer: Layer | None) -> InnerProduct | None:
    """The InnerProduct that does to each row what a Gemm with float weights does."""
    if not isinstance(layer, Gemm) or len(layer.inputs) > 1 or not layer.constantB:
        return None
    if layer.constantA or layer.transA or layer.output_transpose or layer.output_N1M:
        return None
    if layer.int8_scale_term or layer.output_elempack or layer.output_elemtype:
        return None
    matrix = layer.weights["B"] if layer.transB else layer.weights["B"].T
    weights = {"weight": matrix if layer.alpha == 1 else matrix * np.float32(layer.alpha)}
    if "C" in layer.weights:
        if layer.constant_broadcast_type_C not in (_SCALAR_C, _ROW_C):
            return None
        bias = layer.weights["C"].ravel() * layer.alpha * layer.beta
        weights["bias"] = np.full(len(matrix), bias, np.float32)
    product = InnerProduct(layer.name, layer.inputs, layer.outputs, weights)
    product.num_output, product.weight_data_size = len(matrix), matrix.size
    product.bias_term = "bias" in weights
    return product


def linear_gemm(
    name: str, inputs: list[str], outputs: list[str], weight: Array, bias: Array | None
) -> Gemm:
    """`x @ weight.T + bias`"""
    gemm = Gemm(name, inputs, outputs, transB=1, constantB=1, constantC=1)
    gemm.constantN, gemm.constantK = weight.shape
    gemm.weights["B"], gemm.constant_broadcast_type_C = np.ascontiguousarray(weight), NO_C
    if bias is not None:
        set_gemm_bias(gemm, bias)
    return gemm


def set_gemm_bias(gemm: Gemm, bias: Array) -> None:
    gemm.constantC, gemm.constant_broadcast_type_C = 1, _ROW_C
    gemm.weights["C"] = np.asarray(bias, np.float32).reshape(1, -1)


def is_linear_gemm(layer: Layer) -> bool:
    """Whether it has the form that `linear_gemm` gives."""
    if not isinstance(layer, Gemm) or not layer.transB or (layer.alpha, layer.beta) != (1, 1):
        return False
    has_row = "C" not in layer.weights or layer.constant_broadcast_type_C == _ROW_C
    return has_row and _as_inner_product(layer) is not None


def _as_gemm(layer: InnerProduct) -> Gemm:
    """Without its activation."""
    weight = layer.weights["weight"].reshape(layer.weight_shape)
    return linear_gemm(layer.name, layer.inputs, layer.outputs, weight, layer.weights.get("bias"))


def make_gemm_linear(editor: Editor, layer: Layer) -> bool:
    """Only that form is fitted to its tokens."""
    if not editor.options.for_int8 or is_linear_gemm(layer):
        return False
    product = _as_inner_product(layer)
    if not product or not fits_fp16(product.weights["weight"], *product.weights.values()):
        return False
    editor.replace(layer, _as_gemm(product))
    return True


def inner_product_to_gemm(editor: Editor, layer: Layer) -> bool:
    """InnerProduct is made for one vector: it tiles no rows, and has no VNNI or sdot kernel."""
    # An int8 Gemm could not keep stored scales.
    if not isinstance(layer, InnerProduct) or layer.is_int8 or layer.name in editor.options.scaled:
        return False
    if editor.options.release < (_INT8_GEMM_RELEASE if editor.options.for_int8 else _GEMM_RELEASE):
        return False
    x = editor.shape(layer.inputs[0])
    if len(x) != 2 or x[0] == 1 or x[1] != layer.num_input:
        return False
    editor.replace(layer, *then_activation(editor, layer, _as_gemm(layer)))
    return True


def gemm_to_inner_product(editor: Editor, layer: Layer) -> bool:
    """On one vector, InnerProduct is the quicker, and has an int8 form in every release."""
    if not isinstance(layer, Gemm) or editor.shape(layer.inputs[0])[:-1] not in ((), (1,)):
        return False
    product = _as_inner_product(layer) if editor.shape(layer.inputs[0]) else None
    if not product or not fits_fp16(product.weights["weight"], *product.weights.values()):
        return False
    product.weights["weight"] = np.ascontiguousarray(product.weights["weight"])
    product.outputs = [editor.new_name(f"{layer.outputs[0]}_vector")]
    # Gemm gives a matrix of one row, whatever it is given.
    name = editor.new_name(f"{layer.name}_row")
    row = Reshape(name, product.outputs, layer.outputs, w=product.num_output, h=1)
    editor.replace(layer, product, row)
    return True


def fold_columns(editor: Editor, layer: Layer) -> bool:
    """A scale or a shift of each column: after a Gemm, LayerNorm or RMSNorm, or before a Gemm."""
    affine = as_column_affine(editor, layer)
    if not affine:
        return False
    producer = editor.private_producer(affine.source)
    if producer and _fold_into(editor, producer, affine):
        editor.absorb(layer, affine.source)
        return True
    if layer.outputs[0] in editor.pinned or not is_mild(affine):
        return False
    readers = editor.graph.consumers(layer.outputs[0])
    products = [product for reader in readers if (product := _as_inner_product(reader))]
    if len(products) != len(readers) or not fold_weights(products, fold_before, affine):
        return False
    for reader, product in zip(readers, products, strict=True):
        editor.replace(reader, _as_gemm(product))
    return editor.bypass(layer, affine.source)


def _fold_into(editor: Editor, layer: Layer, affine: Affine) -> bool:
    if product := _as_inner_product(layer):
        folded = fold_weights([product], fold_after, affine)
        if folded:
            editor.replace(layer, _as_gemm(product))
        return folded
    if not isinstance(layer, LayerNorm | RMSNorm) or not layer.affine:
        return False
    if affine.scale.size not in (1, layer.affine_size):
        return False
    if affine.shifts and isinstance(layer, RMSNorm):
        return False
    gamma = layer.weights["gamma"] * affine.scale
    beta = layer.weights.get("beta", 0) * affine.scale + affine.shift
    if not fits_fp16(gamma, beta):
        return False
    terms = {"gamma": gamma, "beta": beta}
    layer.weights = {name: terms[name].astype(np.float32) for name in layer.weights}
    return True
