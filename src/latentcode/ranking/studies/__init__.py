"""The studies of correctness directions: the configuration sweep, and controlled pairs from mutants."""

from latentcode.exports import attach_exports

__getattr__, __dir__ = attach_exports(__name__, __file__)
