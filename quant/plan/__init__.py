"""Each layer's scales, or the reason that it stays float."""
