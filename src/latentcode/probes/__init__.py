"""Linear probes on activations: capture, estimators, training and serialization."""
