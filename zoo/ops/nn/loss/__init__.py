"""Losses that are a sum of elementwise terms."""
