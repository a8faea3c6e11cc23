"""Boundary cases and benchmark shapes, one file for each file of operators."""
