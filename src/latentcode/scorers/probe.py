"""The probe as a scorer. Scores are cached by sample, so a repeated call loads neither the model nor its tokenizer."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from latentcode.data.samples import Sample
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Taps
from latentcode.jobs.digest import compute_digest, compute_software_digest
from latentcode.jobs.runner import Job
from latentcode.languages import normalize_sample
from latentcode.languages.base import FailureReason
from latentcode.probes.activations import build_passage, capture_passages
from latentcode.probes.features import FEATURE_NAMES, compute_features
from latentcode.probes.probe import Probe
from latentcode.scorers.base import BatchScorer, Score, compute_sample_digest


@dataclass(frozen=True)
class ProbeScorer(BatchScorer):
    """Scores programs with `probe` from `engine`'s activations. A score depends only on its task and program.

    Its components are `activations` (their term of the score), the static checks and any `mean_logprob`.
    Raises `InputError` if `engine` lacks the weights that `probe` was fitted on.
    """

    probe: Probe
    engine: Engine

    def __post_init__(self) -> None:
        self.probe.card.model.require_match(self.engine, "this probe", "fit")

    def preload_model(self) -> None:
        """Load the tokenizer and the weights that scoring uses, so that the first call does not wait for them."""
        config = self.probe.card.recipe
        _ = self.engine.chat
        self.engine.preload_weights(Taps(config.layers, config.heads), logprobs=config.logprobs)

    def score_samples(self, samples: Sequence[Sample]) -> list[Score]:
        """Return a score for each of `samples`, in order. Uncached samples of all tasks share forward passes."""
        software = compute_software_digest("torch", "transformers", "tokenizers")  # activations survive an upgrade
        metadata, weights = self.probe.card.model_dump_json(), self.probe.weights.tobytes()
        prefix = compute_digest("probe score", software, self.engine.local_identity, metadata, weights)
        return Job[Sample, Score](
            label=None,
            get_key=lambda sample: compute_digest(prefix, compute_sample_digest(sample)),
            compute_batch=self._compute_scores,
            encode=lambda score: json.dumps(score.to_json()).encode(),
            decode=lambda data: Score.from_json(json.loads(data)),
        ).run(samples)

    def _compute_scores(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Score]]:
        engine, config = self.engine, self.probe.card.recipe
        # A task that exceeds the context length by itself is tokenized once, not with each of its candidates.
        build_stub_passage = cache(lambda task: build_passage(engine, config, task, "pass"))
        pending, passages = [], []
        for index, sample in enumerate(samples):
            if not (program := normalize_sample(sample)).code:
                yield index, Score(failure=program.failure, detail=program.detail)
                continue
            if len((passage := build_stub_passage(sample.task)).tokens) <= engine.context_length:
                passage = build_passage(engine, config, sample.task, program.code)
            if (token_count := len(passage.tokens)) > engine.context_length:
                detail = f"{token_count:,} tokens with the task, and the context length is {engine.context_length:,}"
                yield index, Score(failure=FailureReason.TOO_LONG, detail=detail)
                continue
            pending.append((index, sample.task, program.code))
            passages.append(passage)
        for passage_index, activations in capture_passages(engine, config, passages):
            index, task, code = pending[passage_index]
            components = {"activations": self.probe.score_activations(activations)}
            if config.logprobs:
                components["mean_logprob"] = float(activations.logprobs.mean())
            features = compute_features(task, code, activations.logprobs)
            components |= dict(zip(FEATURE_NAMES[1:], features[1:].tolist(), strict=True))
            yield index, Score(components["activations"] + self.probe.score_features(features), components)
