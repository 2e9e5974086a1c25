"""Ranking candidate programs, evaluating a scorer, and the studies of how well activations predict correctness."""
