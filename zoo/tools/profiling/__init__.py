"""`zoo.profile`: cut a function into parts, and time each."""
