"""Sliding windows, for convolution and pooling, with any number of spatial axes.

| file | has |
|---|---|
| `geometry.py` | which pixel each tap of a window reads, forward and backward |
| `halo.py` | tiles of an image with a halo round them, and their BlockSpecs |
| `tpu.py` | the layout that takes the place of those on a TPU |
| `pooling.py` | the kernel in which channels do not mix |
| `arguments.py` | the checks on sizes and layouts |
"""
