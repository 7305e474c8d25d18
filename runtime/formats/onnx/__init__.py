"""The ONNX importer. Import this package only where it is used: it imports onnx."""

from .check import check_rounding
from .cutting import table_before_top_k
from .importer import import_onnx, read_onnx
from .registry import OPERATORS
from .source import onnx_files

__all__ = [
    "OPERATORS",
    "check_rounding",
    "import_onnx",
    "onnx_files",
    "read_onnx",
    "table_before_top_k",
]
