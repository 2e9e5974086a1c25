"""Per-head analysis of program pairs: probe accuracy, causal effect and steering direction."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentcode.engine.ablation import Head, compute_ablations, estimate_ablations
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Passage, Taps, require_finite
from latentcode.errors import InputError
from latentcode.probes.classification import ClassificationData
from latentcode.settings import DEFAULT_EXACT_HEADS, DEFAULT_EXACT_PAIRS
from latentcode.stats.splits import assign_folds, shuffle_keys
from latentcode.steering.pairs import Pair
from latentcode.steering.splits import get_family

_MAX_CAPTURED_PAIRS, _MAX_SCREENED_PAIRS = 1000, 256


@dataclass(frozen=True)
class Effort:
    """How many `heads` are ablated exactly, and on how many `pairs`."""

    heads: int | None = DEFAULT_EXACT_HEADS  # ranked by the gradient estimate; None selects every head
    pairs: int = DEFAULT_EXACT_PAIRS


@dataclass(frozen=True, eq=False)
class HeadEffects:
    """[layers, heads] arrays. A head that favors the better program has a negative effect."""

    screened: np.ndarray
    effect: np.ndarray
    is_exact: np.ndarray


class HeadAnalysis:
    """The analysis of `pairs` under the model of `engine`. Each property is computed on first access."""

    def __init__(self, engine: Engine, pairs: Sequence[Pair], effort: Effort) -> None:
        self.engine, self._effort = engine, effort
        self.pairs, self._encoded_pairs = [], []
        for pair in _interleave_pairs(pairs)[:_MAX_CAPTURED_PAIRS]:
            encoded = pair.encode_programs(engine)
            if max(len(encoded.chosen.tokens), len(encoded.rejected.tokens)) <= engine.context_length:
                self.pairs.append(pair)
                self._encoded_pairs.append(encoded)
        self.layers = engine.layers_with_heads
        if not self.layers:
            raise InputError(f"{engine.checkpoint.name} has no attention heads to steer. Name another model.")

    @property
    def family_count(self) -> int:
        return len({get_family(pair.task) for pair in self.pairs})

    @cached_property
    def effects(self) -> HeadEffects:
        """Gradient estimates on many pairs, corrected by their mean error against exact ablations on fewer."""
        screened_pairs = self._encoded_pairs[: max(_MAX_SCREENED_PAIRS, self._effort.pairs)]
        estimates, squares = estimate_ablations(self.engine, screened_pairs)
        screened, is_exact = estimates.mean(0), np.zeros(estimates.shape[1:], bool)
        # The estimate is least accurate where per-token terms are large and cancel, so rank by a lower bound.
        lower_bound = screened - 2 * np.sqrt(squares.sum(0)) / len(squares)
        is_exact.flat[np.argsort(lower_bound, axis=None)[: self._effort.heads]] = True
        heads = [Head(self.layers[layer_index], int(head_index)) for layer_index, head_index in np.argwhere(is_exact)]
        exact, effect = compute_ablations(self.engine, screened_pairs[: self._effort.pairs], heads), screened.copy()
        effect[is_exact] += (exact - estimates[: len(exact), is_exact]).mean(0)
        require_finite(effect)
        return HeadEffects(screened, effect, is_exact)

    @cached_property
    def directions(self) -> np.ndarray:
        """[layers, heads, head size]: the unit mean difference, times the standard deviation along it."""
        heads = self._activations[1]
        return scale_to_std((heads[:, 0] - heads[:, 1]).mean(0), heads)

    @property
    def head_activations(self) -> np.ndarray:
        return self._activations[1]

    @cached_property
    def head_accuracy(self) -> np.ndarray:
        """[layers, heads]: probe accuracy, cross-validated by family."""
        by_head = self._activations[1].transpose(2, 3, 0, 1, 4)
        return np.array([list(map(self._compute_accuracy, layer)) for layer in by_head])

    @cached_property
    def layer_accuracy(self) -> list[float]:
        return list(map(self._compute_accuracy, self._activations[0].transpose(2, 0, 1, 3)))

    @property
    def length_accuracy(self) -> float:
        return self._compute_accuracy(np.log([[[len(pair.better)], [len(pair.worse)]] for pair in self.pairs]))

    @cached_property
    def _activations(self) -> tuple[np.ndarray, np.ndarray]:
        """Means over the reply: [pairs, sides, layers, width], and [pairs, sides, layers, heads, size]."""
        sides = [side for pair in self._encoded_pairs for side in (pair.chosen, pair.rejected)]
        passages = [Passage(side.tokens, side.spans) for side in sides]
        captures = dict(self.engine.capture(passages, Taps(self.engine.all_layer_taps.layers, self.layers)))
        layers = np.stack([captures[index].layers[0] for index in range(len(passages))])
        heads = np.stack([captures[index].heads[0] for index in range(len(passages))])
        return layers.reshape(-1, 2, *layers.shape[1:]), heads.reshape(-1, 2, *heads.shape[1:])

    @cached_property
    def _probe_data(self) -> ClassificationData:
        families = np.repeat([get_family(pair.task) for pair in self.pairs], 2)
        labels, groups = np.tile([1, 0], len(self.pairs)), np.unique(families, return_inverse=True)[1]
        return ClassificationData(labels, groups, assign_folds(families.tolist(), 5))

    def _compute_accuracy(self, activations: np.ndarray) -> float:
        scores = self._probe_data.compute_scores(activations.reshape(-1, activations.shape[-1]))
        return float(self._probe_data.is_correct(scores).mean())


def scale_to_std(difference: np.ndarray, activations: np.ndarray) -> np.ndarray:
    """Return `difference`, with each head's norm set to the standard deviation of `activations` along it."""
    unit = normalize_vectors(difference)
    return unit * np.einsum("pslhd,lhd->pslh", activations, unit).std((0, 1))[..., None]


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` with unit norm along the last axis. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _interleave_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    """Return `pairs` in an order whose every prefix is balanced over CWEs, then over tasks."""
    by_text = {f"{pair.task.task_id}\n{pair.better}\n{pair.worse}": pair for pair in pairs}
    ordered = [by_text[text] for text in shuffle_keys(list(by_text))]
    for get_group in (lambda pair: pair.task, lambda pair: pair.task.cwe):
        counts, positions = Counter[object](), {}
        for pair in ordered:
            counts[get_group(pair)] += 1
            positions[pair] = counts[get_group(pair)]
        ordered.sort(key=positions.__getitem__)
    return ordered
