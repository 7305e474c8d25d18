"""A model, and how it is read, written and run."""

from . import layers
from .errors import DataError, ModelError, NcnnqError
from .formats import load_graph, read_ncnn, write_ncnn
from .graph import Graph
from .layer import Float, Floats, Int, Ints, Layer, Text, Weight, register
from .net import Extractor, Net

__all__ = [
    "DataError",
    "Extractor",
    "Float",
    "Floats",
    "Graph",
    "Int",
    "Ints",
    "Layer",
    "ModelError",
    "NcnnqError",
    "Net",
    "Text",
    "Weight",
    "layers",
    "load_graph",
    "read_ncnn",
    "register",
    "write_ncnn",
]
