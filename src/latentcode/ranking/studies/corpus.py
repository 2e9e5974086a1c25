"""The activations of a study's programs, captured once per framing and shared by all folds."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcode.engine.engine import Engine
from latentcode.engine.trie import Trie
from latentcode.probes.activation_store import ActivationStore
from latentcode.probes.activations import Program, build_passage, capture_passages
from latentcode.probes.config import ASKED_CORRECT, ASKED_WRONG, CONCEPT, NEUTRAL, Pooling, ProbeConfig, PromptTemplate
from latentcode.ranking.studies.candidate_sets import CandidateSet, CandidateSets

POOLINGS: tuple[Pooling, ...] = ("last", "mean")
# Each framing's prompt templates for a correct program and for a wrong one.
FRAMINGS: dict[str, tuple[PromptTemplate, PromptTemplate]] = {
    "neutral": (NEUTRAL, NEUTRAL),
    "concept": (CONCEPT, CONCEPT),
    "function": (ASKED_CORRECT, ASKED_WRONG),
}
log = logging.getLogger(__name__)


class PairIndices(NamedTuple):
    """The row indices of every (correct, wrong) pair, in the order of their candidate sets."""

    correct: np.ndarray
    wrong: np.ndarray
    starts: np.ndarray  # the index of each candidate set's first pair
    weights: np.ndarray  # sum to 1 within each candidate set


@dataclass
class Corpus:
    """The activations of all programs under one framing. The blocks of `store` are ordered by pooling, then layer."""

    rows: dict[tuple[Program, bool], int]  # row index by (program, is correct)
    store: ActivationStore
    mean_logprob: np.ndarray  # computed under the neutral framing only

    def __contains__(self, candidates: CandidateSet) -> bool:
        return all(key in self.rows for key in _get_row_keys(candidates))

    def get_pair_indices(self, sets: CandidateSets) -> PairIndices:
        """Return the row indices of the pairs in `sets`."""
        counts = np.array([len(candidates.wrong) for candidates in sets])
        correct = np.repeat([self.rows[(candidates.task, candidates.correct), True] for candidates in sets], counts)
        wrong = [self.rows[(candidates.task, code), False] for candidates in sets for code in candidates.wrong]
        return PairIndices(correct, np.array(wrong), counts.cumsum() - counts, np.repeat(1 / counts, counts))


def capture_corpora(engine: Engine, sets: Mapping[str, Iterable[CandidateSet]], stack: ExitStack) -> dict[str, Corpus]:
    """Return a corpus for each framing in `sets`, without the programs that exceed the context of `engine`.

    The token count is logged before the capture starts. The corpora stay open until `stack` closes.
    """
    layers = tuple(range(1, engine.layer_count + 1))
    plans = {}
    for name, framing_sets in sets.items():
        configs = [
            ProbeConfig(framing=t, readouts=POOLINGS, layers=layers, logprobs=t == NEUTRAL) for t in FRAMINGS[name]
        ]
        keys = dict.fromkeys(key for candidates in framing_sets for key in _get_row_keys(candidates))
        passages = {key: build_passage(engine, configs[not key[1]], *key[0]) for key in keys}
        plans[name] = configs[0], {key: p for key, p in passages.items() if len(p.tokens) <= engine.context_length}
    log.info(
        "%s captures %s programs under %d framings: %s distinct tokens, including any that are cached.",
        engine.checkpoint.short_name,
        f"{len({key for _, passages in plans.values() for key in passages}):,}",
        len(plans),
        f"{sum(len(Trie([passage.tokens for passage in passages.values()])) for _, passages in plans.values()):,}",
    )
    corpora = {}
    for name, (config, passages) in plans.items():
        store, mean_logprob = stack.enter_context(ActivationStore(len(passages))), np.zeros(len(passages))
        for row, activations in capture_passages(engine, config, list(passages.values())):
            store.write_row(row, activations.states)
            mean_logprob[row] = activations.logprobs.mean() if config.logprobs else 0
        corpora[name] = Corpus({key: row for row, key in enumerate(passages)}, store, mean_logprob)
    return corpora


def _get_row_keys(candidates: CandidateSet) -> list[tuple[Program, bool]]:
    task = candidates.task
    return [((task, candidates.correct), True), *(((task, code), False) for code in candidates.wrong)]
