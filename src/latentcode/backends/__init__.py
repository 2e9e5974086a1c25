"""Local and remote models behind one interface. Only this package drives the decoder."""
