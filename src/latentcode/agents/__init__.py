"""Probe and watch coding agents."""

from latentcode.exports import attach_exports

__getattr__, __dir__ = attach_exports(__name__, __file__)
