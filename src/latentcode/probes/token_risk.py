"""The risk that a token belongs to a bug: a network with one hidden layer on that token's activations."""

from typing import NamedTuple

import numpy as np

_CHUNK_TOKENS = 1024  # converted to float32 at a time


class RiskNetwork(NamedTuple):
    hidden_weights: np.ndarray  # [units, the trace's width]
    hidden_biases: np.ndarray  # [units]
    output_weights: np.ndarray  # [units]

    def compute_token_risks(self, trace: np.ndarray) -> np.ndarray:
        """Return the risk of each token of `trace`, [tokens, width], as a logit."""
        chunks = np.split(trace, range(_CHUNK_TOKENS, len(trace), _CHUNK_TOKENS))
        hidden = np.concatenate([chunk @ self.hidden_weights.T for chunk in chunks]).astype(float) + self.hidden_biases
        return (
            hidden * (1 + np.tanh((2 / np.pi) ** 0.5 * (hidden + 0.044715 * hidden**3))) / 2 @ self.output_weights
        )  # GELU


def pool_token_risks(risks: np.ndarray) -> float:
    """Return a soft maximum of `risks`: one faulty token makes a program wrong, however long it is."""
    return float(np.logaddexp.reduce(risks))
