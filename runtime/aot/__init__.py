"""Compiling a model ahead of time, to an object file and its C header.

tracing -> image (jobs and weights) -> module (kernels, instance, pixels) -> object, header
"""

from .build import CompiledModel, compile_model
from .platforms import PLATFORMS

__all__ = ["PLATFORMS", "CompiledModel", "compile_model"]
