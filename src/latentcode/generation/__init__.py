"""Samples and test inputs written by a model."""
