"""Arrays in 8 or 4 bits, and a linear layer that reads them."""
