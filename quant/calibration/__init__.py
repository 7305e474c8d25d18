"""Measuring the float model on samples, and the methods that need no more than that."""
