"""Measuring models: cost, error, each layer's sensitivity, time."""
