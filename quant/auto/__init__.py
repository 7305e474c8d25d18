"""The methods that run the model to decide: `auto` and `eq`. docs/method.md explains them."""

from .contest import plan_table
from .quantization import Quantized, output_files, quantize
from .techniques import Technique

__all__ = ["Quantized", "Technique", "output_files", "plan_table", "quantize"]
