"""Enlarge a photo with a trained network. Training scores its model with the same code."""

from recipes.models.tiled_upscale import result_size, upscale

__all__ = ["result_size", "upscale"]
