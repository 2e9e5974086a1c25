"""The `review` method: ridge regression on pooled activations, stacked with the risk of the riskiest tokens."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from latentcode.engine.passages import Passage, Span
from latentcode.probes.activation_store import ActivationStore, TraceStore
from latentcode.probes.edits import Edit, get_trace_window
from latentcode.probes.estimators import LinearModel, TrainingSet, fit_ridge
from latentcode.probes.grouping import split_group_indices
from latentcode.probes.risk_training import Comparison, RiskTrainer, Segment
from latentcode.probes.token_risk import RiskNetwork, pool_token_risks

_NETWORK_COUNT = 3
_MAX_PASSING_COMPARED = 4  # with each failing program whose bug is not located


@dataclass(frozen=True, kw_only=True)
class ReviewModel(LinearModel):
    traces: TraceStore = field(repr=False)
    network: RiskNetwork
    risk_weight: float

    def compute_scores(self, store: ActivationStore, data: TrainingSet) -> np.ndarray:
        risks = _compute_program_risks(self.network, self.traces, data.rows)
        return super().compute_scores(store, data) + self.risk_weight * risks


class ReviewEstimator:
    """Fits on `traces`, the activations of `passages` at `layer_count` layers. `edits` is keyed by the failing row."""

    def __init__(
        self, traces: TraceStore, passages: Sequence[Passage], edits: Mapping[int, Edit], layer_count: int
    ) -> None:
        self._traces, self._passages = traces, passages
        self._edits_by_parent: dict[int, dict[int, Edit]] = defaultdict(dict)
        for row, edit in edits.items():
            if row in traces:
                self._edits_by_parent[edit.parent][row] = edit
        untruncated_rows = [row for row, passage in enumerate(passages) if passage.spans and row in traces]
        self._trainer = RiskTrainer(traces, untruncated_rows, layer_count)

    def fit_model(self, store: ActivationStore, data: TrainingSet, seed: int) -> ReviewModel:
        """Train a network without each fold of `data`, and stack its out-of-fold risk with ridge regression on `store`.

        The model's network is the mean of those networks.
        """
        folds, networks, risks = data.assign_folds(_NETWORK_COUNT, seed), [], np.zeros(len(data.rows))
        for fold in range(_NETWORK_COUNT):
            training = data.select_rows(folds != fold)
            groups = [self._build_comparisons(training, indices) for indices in split_group_indices(training.groups)]
            networks.append(self._trainer.train_network(groups, seed + fold))
            risks[folds == fold] = _compute_program_risks(networks[-1], self._traces, data.rows[folds == fold])
        model = fit_ridge(store, replace(data, features=np.column_stack([data.features, risks])), seed)
        weights, biases, outputs = map(np.concatenate, zip(*networks, strict=True))
        return ReviewModel(
            model.weights,
            model.feature_weights[:-1],
            model.hyperparameters,
            traces=self._traces,
            network=RiskNetwork(weights, biases, outputs / _NETWORK_COUNT),
            risk_weight=float(model.feature_weights[-1]),
        )

    def _build_comparisons(self, data: TrainingSet, indices: np.ndarray) -> list[Comparison]:
        """An edit is compared with the same tokens of its parent, and with all of them. Other failures count whole."""
        passing, failing = (data.rows[indices[data.passed[indices] == verdict]].tolist() for verdict in (True, False))
        comparisons, unlocated = [], set(failing)
        for parent in passing:
            for row, edit in self._edits_by_parent[parent].items():
                if row in unlocated or not self._passages[row].spans:  # a truncated row belongs to its parent's fold
                    unlocated.discard(row)
                    segment = self._get_segment(row, edit.span)
                    comparisons += [(segment, self._get_segment(parent, span)) for span in (edit.parent_span, None)]
        for position, row in enumerate(sorted(unlocated)):
            compared = np.roll(passing, position)[:_MAX_PASSING_COMPARED].tolist()
            comparisons += [(self._get_segment(row), self._get_segment(other)) for other in compared]
        return comparisons

    def _get_segment(self, row: int, span: Span | None = None) -> Segment:
        if span:
            return Segment(row, *get_trace_window(self._passages[row], span))
        return Segment(row, 0, self._traces.get_token_count(row))


def _compute_program_risks(network: RiskNetwork, traces: TraceStore, rows: np.ndarray) -> np.ndarray:
    return np.array([pool_token_risks(network.compute_token_risks(traces.read_trace(row))) for row in rows])
