"""What a function's launches read, hold and compute, counted without running them."""
