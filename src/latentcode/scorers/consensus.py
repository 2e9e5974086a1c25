"""Consensus without execution: a program that resembles the other candidates is more often correct."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from latentcode.data.samples import Sample
from latentcode.jobs.digest import compute_digest, compute_software_digest
from latentcode.jobs.runner import Job
from latentcode.languages import normalize_sample
from latentcode.scorers.base import BatchScorer, Score, compute_sample_digest, group_indices_by_task

_TOKEN = re.compile(r"\w+|\S")
_MAX_REFERENCES = 64  # the most frequent programs, so that the time is linear in the number of candidates


class ConsensusScorer(BatchScorer):
    """Scores a candidate by the mean Jaccard similarity of its token trigrams to those of its task's other candidates.

    Its components are `frequency`, the share of the candidates with the same code, and `size`, its number of trigrams.
    """

    def score_samples(self, samples: Sequence[Sample]) -> list[Score]:
        """Return a score from 0 to 1 for each of `samples`. A lone candidate gets 0. Scores are cached by task."""
        indices = list(group_indices_by_task(samples).values())
        group_scores = Job[list[Sample], list[Score]](
            label=None,
            get_key=lambda group: compute_digest(
                "consensus", compute_software_digest(), *map(compute_sample_digest, group)
            ),
            compute_batch=lambda groups: enumerate(map(_score_group, groups)),
            encode=lambda scores: json.dumps([score.to_json() for score in scores]).encode(),
            decode=lambda data: list(map(Score.from_json, json.loads(data))),
        ).run([[samples[index] for index in group] for group in indices])
        scores = dict(zip(chain(*indices), chain(*group_scores), strict=True))
        return [scores[index] for index in range(len(samples))]


def _score_group(candidates: list[Sample]) -> list[Score]:
    programs = list(map(normalize_sample, candidates))
    scores = compute_consensus([program.code for program in programs])
    return [
        replace(score, failure=program.failure, detail=program.detail)
        for program, score in zip(programs, scores, strict=True)
    ]


def compute_consensus(codes: Sequence[str]) -> list[Score]:
    """Return the consensus of each of the normalized `codes`. An empty one gets no value, and counts for no other."""
    counts = Counter(filter(None, codes))
    trigrams = {code: _find_trigrams(code) for code in counts}
    references = sorted(counts, key=lambda code: (-counts[code], code))[:_MAX_REFERENCES]
    scores = {"": Score()}
    for code, own in trigrams.items():
        weights = {other: counts[other] - (other == code) for other in references}
        overlaps = {other: len(own & trigrams[other]) for other in references}
        total = sum(
            weights[other] * overlap / (len(own) + len(trigrams[other]) - overlap)
            for other, overlap in overlaps.items()
        )
        scores[code] = Score(
            total / max(sum(weights.values()), 1),
            {"frequency": counts[code] / counts.total(), "size": len(trigrams[code])},
        )
    return [scores[code] for code in codes]


def _find_trigrams(code: str) -> set[tuple[str, str, str]]:
    tokens = ["", *_TOKEN.findall(code), ""]
    return set(zip(tokens, tokens[1:], tokens[2:], strict=False))
