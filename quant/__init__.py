"""Measuring, deciding, rewriting and comparing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .comparison import compare
    from .data.samples import Samples, open_samples
    from .llm.pipeline import quantize_weights
    from .pipeline import calibrate, quantize
    from .plan.plan import Plan
    from .plan.table import read_table, write_table

__all__ = [
    "Plan",
    "Samples",
    "calibrate",
    "compare",
    "open_samples",
    "quantize",
    "quantize_weights",
    "read_table",
    "write_table",
]

# Loaded on first use, so that each command imports only what it runs. No module may share a name
# with an export: importing it would replace the function.
_MODULES = {
    "Plan": "plan.plan",
    "Samples": "data.samples",
    "calibrate": "pipeline",
    "compare": "comparison",
    "open_samples": "data.samples",
    "quantize": "pipeline",
    "quantize_weights": "llm.pipeline",
    "read_table": "plan.table",
    "write_table": "plan.table",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
