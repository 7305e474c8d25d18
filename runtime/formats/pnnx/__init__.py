"""PNNX, the PyTorch-shaped format of ncnn's exporter: a .pnnx.param and a .pnnx.bin."""

from . import activations, attention, expression, modules, recurrent, tensors
from .convert import read_pnnx
from .registry import OPERATORS

# Importing the modules fills the registry.
__all__ = [
    "OPERATORS",
    "activations",
    "attention",
    "expression",
    "modules",
    "read_pnnx",
    "recurrent",
    "tensors",
]
