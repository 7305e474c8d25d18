"""Measuring, deciding, rewriting and comparing."""
