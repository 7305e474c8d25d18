"""From an image to a network's input: resize, channel order, mean and norm."""

from .settings import MAX_INPUT_VALUES, PIXEL_FORMS, PRESETS, Preprocessing, check_size, preset

__all__ = ["MAX_INPUT_VALUES", "PIXEL_FORMS", "PRESETS", "Preprocessing", "check_size", "preset"]
