"""Detectors: from their outputs to objects, and how far two sets of objects agree."""
