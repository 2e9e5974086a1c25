"""A fitted probe: one safetensors file, whose metadata has all that is needed to use it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from latentcode.data.io import PathLike
from latentcode.data.tasks import Task
from latentcode.engine.checkpoint import Checkpoint
from latentcode.probes.activations import Activations
from latentcode.probes.config import ProbeConfig
from latentcode.probes.features import FEATURE_NAMES
from latentcode.probes.serialization import ArtifactFormat, ModelIdentity
from latentcode.probes.token_risk import RiskNetwork, pool_token_risks
from latentcode.settings import BUNDLED_DIRECTORY

BUNDLED_PROBES = {
    "small": BUNDLED_DIRECTORY / "granite-4.0-350m.probe",
    "large": BUNDLED_DIRECTORY / "smollm3-3b.probe",
}
_DEFAULT_VARIABLE = "LATENTCODE_PROBE"


class TokenRiskMetadata(BaseModel):
    """The small parameters of a `RiskNetwork`, and the weight of its pooled risks in the score."""

    weight: float
    hidden_biases: list[float]
    output_weights: list[float]


class ProbeMetadata(BaseModel):
    """The field names are the keys of the stored format."""

    model: ModelIdentity
    recipe: ProbeConfig
    method: str
    protocol: str
    bias: float
    signal_weights: dict[str, float]  # by feature name
    chosen: dict[str, float]  # hyperparameters, selected on validation tasks
    sources: dict[str, int]  # the number of training programs by author
    task_marks: list[str]  # the keys of the training tasks
    held_out: dict[str, Any]  # metrics on held-out tasks
    token_risk: TokenRiskMetadata | None = None  # if `recipe.per_token`


_FORMAT = ArtifactFormat(ProbeMetadata, version=2, artifact_name="probe", fit_command="fit")


@dataclass(frozen=True, eq=False)
class Probe:
    """A model of correctness on one model's activations and a few scalar features. It is linear but for token risks."""

    card: ProbeMetadata
    weights: np.ndarray  # [the config's blocks, then any `RiskNetwork`'s units x layers; width]

    @property
    def block_weights(self) -> np.ndarray:
        """The rows of `weights` for the pooled activations."""
        return self.weights[: len(self.card.recipe.blocks)]

    def compute_token_risks(self, activations: Activations) -> np.ndarray:
        """Return the risk that each traced token of `activations` belongs to a bug. The probe must be `per_token`."""
        risk = self.card.token_risk
        assert risk
        rows = self.weights[len(self.block_weights) :, : activations.trace.shape[1] // len(self.card.recipe.layers)]
        parameters = rows.reshape(len(risk.hidden_biases), -1), risk.hidden_biases, risk.output_weights
        return RiskNetwork(*map(np.asarray, parameters)).compute_token_risks(activations.trace)

    def score_activations(self, activations: Activations) -> float:
        """Return the term of the score for `activations`, with the bias."""
        score = float(np.vdot(self.block_weights.astype(float), activations.states)) + self.card.bias
        if self.card.token_risk:
            score += self.card.token_risk.weight * pool_token_risks(self.compute_token_risks(activations))
        return score

    def score_features(self, features: np.ndarray) -> float:
        """Return the term of the score for `features`, which are in the order of `FEATURE_NAMES`."""
        weights = self.card.signal_weights
        return float(sum(weights.get(name, 0) * value for name, value in zip(FEATURE_NAMES, features, strict=True)))

    def filter_unseen_tasks(self, tasks: Sequence[Task]) -> list[Task]:
        """Return those of `tasks` that share neither their text nor a benchmark id with a training task."""
        training_keys = set(self.card.task_marks)
        return [task for task in tasks if not task.task_keys & training_keys]

    def save(self, path: PathLike) -> None:
        """Write the probe to `path` atomically."""
        (_FORMAT if self.card.token_risk else replace(_FORMAT, version=1)).save(path, self.card, self.weights)

    @classmethod
    def load(cls, path: PathLike | None = None) -> Probe:
        """Return the probe in the file `path`, or the bundled probe of that name: "small" or "large".

        By default `path` is LATENTCODE_PROBE, or else "large". Raises `InputError` if the file is missing or damaged.
        """
        path = path or os.environ.get(_DEFAULT_VARIABLE) or BUNDLED_PROBES["large"]
        return cls(*_FORMAT.load(path if Path(path).is_file() else BUNDLED_PROBES.get(str(path), path)))


def load_probe_for_model(model: str) -> Probe:
    """Return the default probe or, if only another bundled probe was fitted on the weights of `model`, that one."""
    default, *others = Probe.load(), *map(Probe.load, BUNDLED_PROBES.values())
    if named := [probe for probe in (default, *others) if probe.card.model.name == model]:
        return named[0]
    digest = Checkpoint.resolve(model, None).weights_digest
    return next((probe for probe in (default, *others) if probe.card.model.weights_digest == digest), default)


def prefer_small_probe[Choice](probe: Choice | None, model: str | None) -> Choice | Path | None:
    """Return the small probe's path unless `probe`, `model` or LATENTCODE_PROBE selects one, and else `probe`."""
    return probe if probe or model or os.environ.get(_DEFAULT_VARIABLE) else BUNDLED_PROBES["small"]
