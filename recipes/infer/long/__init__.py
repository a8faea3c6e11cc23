"""Texts that are longer than a cache, or than one device can hold."""
