"""What a layer costs in stock ncnn on each target, from its parameters and shapes alone."""

from .targets import DEFAULT_TARGET, TARGETS, Target

__all__ = ["DEFAULT_TARGET", "TARGETS", "Target"]
