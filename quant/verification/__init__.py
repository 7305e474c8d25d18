"""Checking the float model, and then the bytes that are to be written."""
