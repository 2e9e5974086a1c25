"""Stored steering vectors: offsets to attention head outputs, with their control arms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel

from latentcode.backends.local import LocalAuthor
from latentcode.backends.prompt_probe import PromptProbe
from latentcode.data.io import PathLike
from latentcode.engine.architecture import Architecture, create_meta_model
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.probes.serialization import ArtifactFormat, ModelIdentity
from latentcode.steering.bundled import resolve_vectors_path

SELECTED_ARM = "vectors"
MitigationKind = Literal["hint", "vectors", "vectors and hint"]


class SteeringConfig(BaseModel, frozen=True):
    """The hyperparameters that the mean-difference method selects. Learned offsets have strength 1."""

    heads: int  # for each of the two directions
    strength: float
    correctness_strength: float = 0


class VectorsMetadata(BaseModel):
    """The metadata of a vectors file. Field names are its stored keys."""

    model: ModelIdentity
    cwes: list[int]
    arms: list[str]  # the name of each row of the weights; the first is the selected arm
    layers: list[int]
    setting: SteeringConfig
    orthogonal: bool
    overlap: int  # heads that get both directions
    passed: bool | None  # whether it outperformed no steering on the validation families; None if it was not fitted
    remedies: dict[int, MitigationKind]  # by CWE: the best mitigation on the validation families
    sources: dict[str, int]  # pair counts by kind
    marks: list[str]  # keys of the families and tasks used for fitting or validation
    validation: list[dict[str, Any]]
    learning: dict[str, float] | None = None  # the `LearningConfig`, if the offsets were learned by gradient descent
    steers_drafts: bool = False  # whether `--safe` steers a task's first program too, and not only its retries
    prompt_probe: PromptProbe | None = None  # selects the prompts to steer; without it, all are steered


_FORMAT = ArtifactFormat(
    VectorsMetadata, version=2, artifact_name="vectors file", fit_command="steer fit", builder="Vectors.from_tensors"
)


@dataclass(frozen=True, eq=False)
class Vectors:
    """Steering offsets for one model, with their metadata in `card`."""

    card: VectorsMetadata
    weights: np.ndarray  # [arms, layers, heads x head size]

    @classmethod
    def from_tensors(cls, offsets: Mapping[int, Any], engine: Engine, strength: float = 1.0) -> Vectors:
        """Return vectors that add `strength` times each of `offsets` to the attention heads' outputs of its layer.

        Args:
            offsets: A tensor or an array of shape [heads, head size] by layer, from 1, as `Capture.heads` holds them.
            engine: The model that the vectors are for.
            strength: A factor on every offset.

        Raises:
            InputError: A layer has no heads, or an offset has another shape or is not finite.
        """
        if not isinstance(offsets, Mapping) or not offsets or not set(offsets) <= set(engine.layers_with_heads):
            given = list(offsets) if isinstance(offsets, Mapping) else type(offsets).__name__
            raise InputError(f"offsets must be a dict with keys among {list(engine.layers_with_heads)}, got {given}.")
        architecture = Architecture.from_model(create_meta_model(engine.load_pretrained("AutoConfig")))
        projections: list[Any] = list(architecture.projections.values())
        width = max(getattr(module, "in_features", 0) or module.nx for module in projections)  # GPT-2 uses Conv1D
        shape, layers = (architecture.head_count, width // architecture.head_count), sorted(offsets)
        tensors = [strength * torch.as_tensor(offsets[layer]).detach().float().cpu() for layer in layers]
        for layer, tensor in zip(layers, tensors, strict=True):
            # A flat vector is refused: one of the residual stream often has the same size, and another meaning.
            if tensor.shape != shape:
                raise InputError(
                    f"offsets[{layer}] must be [heads, head size], {list(shape)}, got {list(tensor.shape)}."
                )
            if not tensor.isfinite().all():
                raise InputError(f"offsets[{layer}] times strength={strength} holds NaN or infinity.")
        weights = torch.stack(tensors)
        card = VectorsMetadata(
            model=ModelIdentity.from_engine(engine),
            cwes=[],
            arms=[SELECTED_ARM],
            layers=layers,
            setting=SteeringConfig(heads=int(weights.any(-1).sum()), strength=strength),
            orthogonal=False,
            overlap=0,
            passed=None,
            remedies={},
            sources={},
            marks=[],
            validation=[],
        )
        return cls(card, weights.flatten(1)[None].numpy())

    def author(self, engine: Engine, arm: str = SELECTED_ARM) -> LocalAuthor:
        """Return a backend that steers `engine` with the offsets of `arm`. Raise `InputError` for another model.

        It steers the prompts that `card.prompt_probe` selects, or all if that is None. Vectors that failed validation
        are accepted, so that they can be evaluated; see `require_success`.
        """
        self.card.model.require_match(engine, "this vectors file", "steer fit")
        backend = create_steered_backend(engine, self.card.layers, self.weights[self.card.arms.index(arm)])
        return replace(backend, prompt_probe=self.card.prompt_probe) if self.card.prompt_probe else backend

    def replace_prompt_probe(self, probe: PromptProbe | None) -> Vectors:
        """Return these vectors with `probe` as their prompt probe. With None, they steer every prompt."""
        return replace(self, card=self.card.model_copy(update={"prompt_probe": probe}))

    def require_success(self) -> None:
        """Raise `InputError` if the vectors failed to outperform no steering on the validation families."""
        if self.card.passed is False:
            raise InputError(
                "These vectors did not beat no steering on the validation families, so only `steer evaluate` and "
                "`generate --safe` take them. Fit them again with more tasks or pairs."
            )

    def save(self, path: PathLike) -> None:
        """Write the vectors to `path` as a safetensors file."""
        # A reader of version 1 would ignore the probe and steer every prompt, so only a file with one needs version 2.
        (_FORMAT if self.card.prompt_probe else replace(_FORMAT, version=1)).save(path, self.card, self.weights)

    @classmethod
    def load(cls, path: PathLike) -> Vectors:
        """Load vectors from `path`, or the default model's if it is the string "bundled".

        Raises `InputError` if the file is missing, corrupt or of another kind.
        """
        return cls(*_FORMAT.load(resolve_vectors_path(path)))


def create_steered_backend(engine: Engine, layers: list[int] | tuple[int, ...], offsets: np.ndarray) -> LocalAuthor:
    """Return a backend that adds each row of `offsets` to the head outputs of the corresponding one of `layers`."""
    rows = zip(layers, offsets.reshape(len(layers), -1), strict=True)
    steering = {layer: torch.tensor(row, dtype=torch.float32) for layer, row in rows if row.any()}
    return LocalAuthor(engine, steering=steering or None)
