"""How good an int8 model is, and which layer is to blame."""

from .driver import compare
from .result import Comparison
from .tasks.decoders import register_decoder

__all__ = ["Comparison", "compare", "register_decoder"]
