"""The file format of probes and steering vectors: safetensors, with JSON metadata under the key `card`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from latentcode.data.io import PathLike, write_bytes
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.jobs.digest import compute_digest


class ModelIdentity(BaseModel):
    """The model that an artifact was fitted on."""

    name: str
    revision: str | None
    weights_digest: str

    @classmethod
    def from_engine(cls, engine: Engine) -> Self:
        """Return the identity of `engine`'s checkpoint."""
        return cls.model_validate(engine.checkpoint, from_attributes=True)

    def load_engine(self, model: str | None = None, device: str | None = None, dtype: str | None = None) -> Engine:
        """Return an engine on `device` in `dtype` for this model, or for `model`, another copy of it."""
        revision = self.revision if model in (None, self.name) else None
        return Engine(model or self.name, device=device, dtype=dtype, revision=revision)

    def matches_engine(self, engine: Engine) -> bool:
        """Return whether `engine` has this model's weights."""
        return engine.checkpoint.weights_digest == self.weights_digest

    def require_match(self, engine: Engine, artifact_name: str, fit_command: str) -> None:
        """Raise an `InputError` that names `artifact_name` and `fit_command`, unless `engine` has these weights."""
        if not self.matches_engine(engine):
            raise InputError(
                f"The weights of {engine.checkpoint.name} are not those that {artifact_name} was fitted on "
                f"({self.name}). Use those, or make one for this model with `latentcode {fit_command}`."
            )


@dataclass(frozen=True)
class ArtifactFormat[Metadata: BaseModel]:
    """A versioned kind of file. `artifact_name` and `fit_command` appear in error messages."""

    metadata_type: type[Metadata]
    version: int
    artifact_name: str
    fit_command: str
    builder: str = ""  # the function, if any, that builds one from plain tensors

    def save(self, path: PathLike, metadata: Metadata, weights: np.ndarray) -> None:
        """Write `metadata` and `weights`, as float32, to `path` with a checksum."""
        text, weights = metadata.model_dump_json(), np.ascontiguousarray(weights, np.float32)
        checksum = compute_digest(text, weights.tobytes())
        header = {"format_version": str(self.version), "card": text, "checksum": checksum}
        write_bytes(path, safetensors.numpy.save({"weights": weights}, header))

    def load(self, path: PathLike) -> tuple[Metadata, np.ndarray]:
        """Return the metadata and weights at `path`. Raises `InputError` if it is missing, damaged or too new."""
        name, command = self.artifact_name, f"`latentcode {self.fit_command}`"
        if not Path(path).is_file():
            raise InputError(f"{path}: no such {name}. Check the path, or make one with {command}.")
        try:
            with safe_open(path, "numpy") as file:
                if "card" not in (header := file.metadata() or {}):
                    fix = f"build one from its tensors with {self.builder}(...).save(path), or " * bool(self.builder)
                    raise InputError(
                        f"{path} holds tensors but no metadata, so it is no {name}: nothing names its model and "
                        f"layers. Instead, {fix}run {command}."
                    )
                weights = file.get_tensor("weights")
            if (version := int(header["format_version"])) <= self.version:
                if header["checksum"] != compute_digest(header["card"], weights.tobytes()):
                    raise ValueError("its checksum does not match")
                return self.metadata_type.model_validate_json(header["card"]), weights
        except InputError:
            raise
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is damaged or is no {name} ({cause}). Copy it again, or run {command}.") from None
        raise InputError(f"{path} has format version {version}, which is newer than this latentcode. Upgrade it.")
