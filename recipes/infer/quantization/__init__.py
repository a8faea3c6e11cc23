"""Rounding a model's weights, and storing the result."""
