"""Model files. Formats know the Graph; the Graph knows no format."""

from .load import load_graph, model_files
from .ncnn import encode_ncnn, read_ncnn, write_ncnn

__all__ = ["encode_ncnn", "load_graph", "model_files", "read_ncnn", "write_ncnn"]
