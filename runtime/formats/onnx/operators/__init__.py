"""The ONNX operators that become ncnn layers. Importing a module registers its operators."""

from . import arithmetic, layout, networks, recurrent, resizing, transformers

__all__ = ["arithmetic", "layout", "networks", "recurrent", "resizing", "transformers"]
