"""How good an int8 model is, and which layer is to blame."""

from ..tasks.detection.decoders import register_decoder
from .driver import Comparison, compare

__all__ = ["Comparison", "compare", "register_decoder"]
