"""Whether a model uses the tests in its prompt."""
