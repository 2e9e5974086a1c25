"""Rank patches to a repository: parse and apply them in memory, score them, and run tests on sandboxed copies."""
