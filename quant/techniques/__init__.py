"""The techniques of `auto`."""
