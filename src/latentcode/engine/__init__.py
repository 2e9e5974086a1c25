"""The PyTorch runtime: model loading, activation capture, batched decoding and head ablation."""
