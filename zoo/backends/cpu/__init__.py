"""The native back end: a compiler from a Pallas kernel to vector code for this CPU."""
