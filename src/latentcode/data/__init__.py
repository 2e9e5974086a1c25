"""Records and the files they come from."""
