"""Scorers: the probe, the baselines and users' own functions. The public names are listed in `__init__.pyi`."""

from latentcode.exports import attach_exports

__getattr__, __dir__ = attach_exports(__name__, __file__)
