"""`zoo.compile`: build kernels for accelerators that this machine does not have."""
