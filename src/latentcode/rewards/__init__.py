"""Reward functions for reinforcement learning on code, in the signatures of TRL and verl."""

from latentcode.exports import attach_exports

__getattr__, __dir__ = attach_exports(__name__, __file__)
