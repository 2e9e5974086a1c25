"""Sample next tokens, each sequence from its own random generator, usually without sorting the vocabulary."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

_BLOCK_SIZE = 256
MIN_TEMPERATURE = 1e-5  # a lower temperature could round to zero, so it means greedy decoding
_MAX_REJECTIONS = 16  # a try is accepted with probability top_p or more, so a small top_p needs a bound


def sample_tokens(logits: Tensor, temperature: float, top_p: float, rngs: Sequence[np.random.Generator]) -> list[int]:
    """Sample one token with each of `rngs` from `logits`, in bounded time for any `temperature` and `top_p`.

    Raises `FloatingPointError` if the logits to sample from contain NaN or positive infinity.
    """
    if temperature < MIN_TEMPERATURE:
        return [int(logits.argmax())] * len(rngs)
    scaled = logits.float()
    probabilities = torch.softmax((scaled - scaled.max()) / temperature, -1).cpu().numpy()
    # Two short cumulative sums, over blocks and then within one, replace one over the vocabulary.
    block_ends = np.add.reduceat(probabilities, np.arange(0, len(probabilities), _BLOCK_SIZE)).cumsum(dtype=float)
    if not np.isfinite(block_ends[-1]):
        raise FloatingPointError("The model's logits are not finite.")
    get_nucleus = cache(lambda: _compute_nucleus(probabilities, top_p))
    return [_sample_token(probabilities, block_ends, top_p, rng, get_nucleus) for rng in rngs]


def _sample_token(
    probabilities: np.ndarray,
    block_ends: np.ndarray,
    top_p: float,
    rng: np.random.Generator,
    get_nucleus: Callable[[], np.ndarray],
) -> int:
    """Use rejection sampling from the whole distribution, then the explicit nucleus. Both give one distribution."""
    for _ in range(_MAX_REJECTIONS):
        block_start = _BLOCK_SIZE * _sample_index(block_ends, rng)
        token = block_start + _sample_index(probabilities[block_start:][:_BLOCK_SIZE].cumsum(dtype=float), rng)
        probability = probabilities[token]
        # float(): NumPy would compare in float32, where a top_p below 1e-45 is 0.
        if probability >= 1 - top_p or float(probabilities[probabilities > probability].sum()) < top_p:
            return token
    nucleus = get_nucleus()
    return int(nucleus[_sample_index(probabilities[nucleus].cumsum(dtype=float), rng)])


def _compute_nucleus(probabilities: np.ndarray, top_p: float) -> np.ndarray:
    """Return the most probable tokens whose total reaches `top_p`, with any ties of the last. It is never empty."""
    descending = np.sort(probabilities)[::-1]
    last_index = min(int(np.searchsorted(descending.cumsum(dtype=float), top_p)), len(descending) - 1)
    return np.flatnonzero(probabilities >= descending[last_index])


def _sample_index(cumulative_sum: np.ndarray, rng: np.random.Generator) -> int:
    return int(np.searchsorted(cumulative_sum, rng.random() * cumulative_sum[-1], side="right"))
