"""The paper's method: offsets from mean differences, in the heads with the largest causal effect."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from latentcode.steering.heads import HeadAnalysis, normalize_vectors, scale_to_std
from latentcode.steering.vectors import SELECTED_ARM, SteeringConfig

_STRENGTHS, _HEAD_COUNTS, _CORRECTNESS_STRENGTHS = (1, 2, 3, 5), (32, 16, 64), (1, 2)


class OffsetBuilder:
    """Builds [layers, heads, head size] offsets. Strengths are non-negative, so all point to the safe side."""

    def __init__(self, analyses: Mapping[str, HeadAnalysis], orthogonal: bool) -> None:
        self._analyses, self._safety, self._orthogonal = analyses, analyses["safety"], orthogonal

    def search_configs(
        self, score_config: Callable[[SteeringConfig], tuple[int, int]]
    ) -> tuple[SteeringConfig, dict[str, np.ndarray]]:
        """Return the config with the highest `score_config`, and the offsets of its arm and of the controls.

        A coordinate search scores 8 configs, where a full grid would need 625.
        """

        def tune_parameter(config: SteeringConfig, name: str, values: Sequence[float]) -> SteeringConfig:
            return max((config.model_copy(update={name: value}) for value in values), key=score_config)

        selected = tune_parameter(SteeringConfig(heads=_HEAD_COUNTS[0], strength=1), "strength", _STRENGTHS)
        selected, combined = tune_parameter(selected, "heads", _HEAD_COUNTS), None
        if "correctness" in self._analyses:
            combined = tune_parameter(selected, "correctness_strength", _CORRECTNESS_STRENGTHS)
            selected = max(selected, combined, key=score_config)
        return selected, {SELECTED_ARM: self.build_offsets(selected), **self._build_controls(selected, combined)}

    def build_offsets(self, config: SteeringConfig) -> np.ndarray:
        """Return the sum of the safety offsets and the correctness offsets of `config`."""
        safety = _scale_top_heads(self._safety.effects.effect, self._safety.directions, config)
        if not config.correctness_strength:
            return safety
        analysis = self._analyses["correctness"]
        directions, head_mask = analysis.directions, _select_lowest(analysis.effects.effect, config.heads)
        if self._orthogonal:
            safety_units = normalize_vectors(self._safety.directions)
            residual = directions - np.vecdot(directions, safety_units)[..., None] * safety_units
            directions = scale_to_std(residual, analysis.head_activations)
        return safety + config.correctness_strength * head_mask[..., None] * directions

    def _build_controls(self, selected: SteeringConfig, combined: SteeringConfig | None) -> dict[str, np.ndarray]:
        """Return the control arms by name, each with the strength and head count of `selected`."""
        causal, directions = self._safety.effects.effect, self._safety.directions
        arms = {
            "safety only": _scale_top_heads(causal, directions, selected),
            "probe-ranked heads": _scale_top_heads(-self._safety.head_accuracy, directions, selected),
            "random heads": _scale_top_heads(np.random.default_rng(0).random(causal.shape), directions, selected),
        }
        if "joint" in self._analyses:
            arms["one joint vector"] = _scale_top_heads(causal, self._analyses["joint"].directions, selected)
        return arms | ({"both vectors": self.build_offsets(combined)} if combined else {})

    def count_shared_heads(self, head_count: int) -> int:
        """Return how many heads are among the first `head_count` for both safety and correctness."""
        if "correctness" not in self._analyses:
            return 0
        safety, correctness = self._safety.effects.effect, self._analyses["correctness"].effects.effect
        return int((_select_lowest(safety, head_count) & _select_lowest(correctness, head_count)).sum())


def _scale_top_heads(sort_keys: np.ndarray, directions: np.ndarray, config: SteeringConfig) -> np.ndarray:
    return config.strength * _select_lowest(sort_keys, config.heads)[..., None] * directions


def _select_lowest(values: np.ndarray, count: int) -> np.ndarray:
    mask = np.zeros(values.shape, bool)
    mask.flat[np.argsort(values, axis=None, kind="stable")[:count]] = True
    return mask
