"""Token sequences merged on their shared prefixes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Tokens = NDArray[np.int32]


def count_shared_tokens(first: Sequence[int] | Tokens, second: Sequence[int] | Tokens) -> int:
    """Return the length of the common prefix of `first` and `second`."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differing[0]) if len(differing) else length


class Trie:
    """The prefix tree of `sequences`, with nodes numbered depth first.

    Node a is therefore an ancestor of node b exactly when a <= b <= last_descendant[a], and a range of consecutive
    nodes depends only on itself and on the ancestors of its first node.
    """

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
        previous = path = np.empty(0, np.int32)
        self.paths = [path] * len(sequences)  # each sequence's nodes
        node_count = 0
        for index in order:
            shared_count = count_shared_tokens(previous, sequences[index])
            previous, new_count = sequences[index], len(sequences[index]) - shared_count
            path = np.concatenate([path[:shared_count], np.arange(node_count, node_count + new_count, dtype=np.int32)])
            self.paths[index] = path
            node_count += new_count

        self.tokens, self.depths, self.last_descendant = np.zeros((3, node_count), np.int32)
        for index in order:
            path = self.paths[index]
            self.tokens[path] = sequences[index]
            self.depths[path] = np.arange(len(path))
            self.last_descendant[path] = path[-1]

    def __len__(self) -> int:
        return len(self.tokens)
