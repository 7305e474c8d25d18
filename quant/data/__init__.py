"""Samples and labels, from the forms in which users hold them."""
