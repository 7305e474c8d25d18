"""The ways to run a graph: compiled, by the NumPy references, or in stock ncnn."""
