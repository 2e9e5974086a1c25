"""Line attribution: how much each line of a program lowers the probe's score, or how risky its tokens are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched
from math import ceil

import numpy as np

from latentcode.data.samples import Sample
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Passage, Span
from latentcode.languages import extract_sample_code, get_entry_point, get_language, normalize_sample
from latentcode.probes.activations import EncodedProgram, build_passage, capture_passages, encode_program
from latentcode.probes.probe import Probe
from latentcode.probes.token_risk import pool_token_risks

# Each span costs one pooled state per layer (44 KiB with the small probe), so longer programs pool adjacent lines.
_MAX_POOLED_SPANS = 512

type _StatementShares = Iterator[tuple[int, list[range], np.ndarray]]  # a sample's index, lines and attributions


@dataclass(frozen=True)
class LineFeatures:
    """The per-token terms of the score, for one statement."""

    lines: range  # in the program as written, numbered from 1
    projection: float  # of the statement's mean activations on the probe's mean-pooling weights
    logprobs: np.ndarray


def _capture_line_features(
    engine: Engine, probe: Probe, samples: Sequence[Sample]
) -> Iterator[tuple[int, list[LineFeatures]]]:
    """Yield (index, features of each statement) for `samples`, which must be scorable, in no fixed order."""
    config = probe.card.recipe
    weights = probe.block_weights[[pooling == "mean" for pooling, _, _ in config.blocks]]
    passages, line_maps, line_spans = [], [], []
    for sample in samples:
        program, statement_lines, spans = _locate_statements(engine, probe, sample)
        line_maps.append(statement_lines)
        line_spans.append(spans)
        pooled = tuple((block[0][0], block[-1][1]) for block in batched(spans, _get_block_size(spans), strict=False))
        passages.append(Passage(program.encoded.tokens, pooled, program.get_token_span()))
    for index, activations in capture_passages(engine, config, passages):
        spans, offset = line_spans[index], (passages[index].scored or (0, 0))[0]
        states = np.reshape(activations.states, (len(passages[index].spans), -1))
        block_projections = states @ weights.ravel() if len(weights) else np.zeros(len(states))
        projections = block_projections.repeat(_get_block_size(spans))[: len(spans)].tolist()
        logprobs = [activations.logprobs[start - offset : stop - offset] for start, stop in spans]
        yield index, list(map(LineFeatures, line_maps[index], projections, logprobs, strict=True))


def _locate_statements(engine: Engine, probe: Probe, sample: Sample) -> tuple[EncodedProgram, list[range], list[Span]]:
    """Return the encoded program of `sample`, and each statement's lines as written and span of tokens."""
    code = normalize_sample(sample).code
    program = encode_program(engine, probe.card.recipe.framing, sample.task, code)
    offsets = [0, *accumulate(len(line) + 1 for line in code.split("\n"))]
    line_map = get_language(sample.task).map_source_lines(extract_sample_code(sample), get_entry_point(sample.task))
    spans = [program.get_token_span(offsets[line - 1], min(offsets[line], len(code))) for line in line_map]
    return program, list(line_map.values()), spans


def _get_block_size(spans: Sequence[object]) -> int:
    return max(1, ceil(len(spans) / _MAX_POOLED_SPANS))


def _compute_score_shares(statements: Sequence[LineFeatures], logprob_weight: float) -> np.ndarray:
    """Return how much each of a program's `statements` lowers the score's per-token terms, against their average."""
    lengths = np.array([len(statement.logprobs) for statement in statements])
    terms = np.array([statement.projection + logprob_weight * statement.logprobs.mean() for statement in statements])
    return lengths / lengths.sum() * (np.average(terms, weights=lengths) - terms)


def compute_line_attributions(engine: Engine, probe: Probe, samples: Sequence[Sample]) -> list[dict[int, float]]:
    """Return, for each of `samples`, the attributions by line number. A line with a negative one raises the score."""
    compute_shares = _attribute_token_risks if probe.card.recipe.per_token else _attribute_mean_terms
    attributions: list[dict[int, float]] = [{} for _ in samples]
    for index, statement_lines, shares in compute_shares(engine, probe, samples):
        for lines, share in zip(statement_lines, shares, strict=True):
            for line in lines:
                attributions[index][line] = attributions[index].get(line, 0) + float(share)
    return attributions


def _attribute_mean_terms(engine: Engine, probe: Probe, samples: Sequence[Sample]) -> _StatementShares:
    logprob_weight = probe.card.signal_weights.get("mean_logprob", 0)
    if not logprob_weight and "mean" not in probe.card.recipe.readouts:
        logprob_weight = 1  # a last-token probe has no per-line terms, so surprisal is used instead
    for index, statements in _capture_line_features(engine, probe, samples):
        yield index, [statement.lines for statement in statements], _compute_score_shares(statements, logprob_weight)


def _attribute_token_risks(engine: Engine, probe: Probe, samples: Sequence[Sample]) -> _StatementShares:
    """A statement's pooled risk is made positive. The passages are cached from scoring."""
    config = probe.card.recipe
    passages = [build_passage(engine, config, sample.task, normalize_sample(sample).code) for sample in samples]
    for index, activations in capture_passages(engine, config, passages):
        program, statement_lines, spans = _locate_statements(engine, probe, samples[index])
        risks, offset = probe.compute_token_risks(activations), program.get_token_span()[0]
        pooled = np.array([pool_token_risks(risks[start - offset : stop - offset]) for start, stop in spans])
        yield index, statement_lines, np.logaddexp(0, pooled)
