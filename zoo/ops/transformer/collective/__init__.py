"""Operators that span several devices, and compute while their data travels."""
