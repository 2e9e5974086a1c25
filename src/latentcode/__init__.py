"""Rank candidate programs from a code model's activations, and study how well that works.

The public names are listed in `__init__.pyi`. They load on first use,
so that the command line and the grader start without torch.
"""

from latentcode.exports import attach_exports

__getattr__, __dir__ = attach_exports(__name__, __file__)
