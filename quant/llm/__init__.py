"""Weights of 4, 6 or 8 bits in blocks, for language models and other transformers."""
