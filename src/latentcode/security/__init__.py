"""Static taint analysis of one Python file, for five CWEs."""
