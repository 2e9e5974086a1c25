"""Static analysis and transformation of Python source. No module here executes it."""
