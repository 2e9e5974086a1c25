"""Trie attention in which a token's arithmetic does not depend on the other sequences of its forward pass.

int8 needs this. A float32 difference in the last bit can change how an activation is rounded, and later layers amplify
that change to the size of the whole quantization error.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from latentcode.engine.attention import TrieLayout, create_additive_mask

_ROW_MULTIPLE = 4  # BLAS multiplies a remainder of fewer rows with another kernel, which rounds differently


class AlignedTrieLayout(TrieLayout):
    """Each block holds queries of one path, whose depths lie between two consecutive multiples of `block_size`.

    A block's keys are that path's, in order and padded to the larger multiple, so a token's sums have the same terms
    at the same indexes in any trie.
    """

    def _plan_blocks(
        self, window: int | None, group_size: int, like: Tensor
    ) -> Iterator[tuple[slice | Tensor, slice | Tensor, Tensor]]:
        depths, size, node_count = self._depths, self._block_size, len(self._nodes)
        starts_block = (depths % size == 0) | (np.diff(depths, prepend=0) != 1)
        starts_block[: self._offset], starts_block[self._offset] = False, True
        for start, stop in pairwise([*np.flatnonzero(starts_block).tolist(), node_count]):
            block_depth = depths[start] // size * size
            min_depth = max(0, block_depth - window + 1) if window else 0
            key_depths = np.arange(min_depth, block_depth + size)
            ancestors = np.flatnonzero(self._last_nodes[:start] >= self._nodes[start])
            columns = np.concatenate([ancestors, np.arange(start, start + size)])[key_depths]
            padding = -(stop - start) % (_ROW_MULTIPLE // math.gcd(_ROW_MULTIPLE, group_size))
            rows = np.arange(start, stop + padding).clip(max=stop - 1)
            distances = depths[rows, None] - key_depths
            visible = (distances >= 0) & (distances < (window or math.inf))
            yield (
                _create_selector(rows - self._offset),
                _create_selector(columns.clip(max=node_count - 1)),
                create_additive_mask(np.tile(visible, (group_size, 1)), like),
            )


def _create_selector(indexes: np.ndarray) -> slice | Tensor:
    """Return `indexes`, which may repeat, as a slice if they are consecutive and otherwise as a tensor."""
    return slice(indexes[0], indexes[-1] + 1) if (np.diff(indexes) == 1).all() else torch.from_numpy(indexes)
