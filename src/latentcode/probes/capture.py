"""`capture`: the activations of samples as arrays, for analysis elsewhere."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from latentcode.data.io import PathLike, replace_atomically
from latentcode.data.samples import Sample
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.languages import extract_sample_code, normalize_sample
from latentcode.languages.base import FailureReason, NormalizedCode
from latentcode.languages.detection import assign_languages
from latentcode.probes.activations import build_passage, capture_passages
from latentcode.probes.config import AS_WRITTEN, ProbeConfig
from latentcode.probes.serialization import ModelIdentity

_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class SampleActivations:
    """What `capture` returns. The arrays and `task_ids` have one entry for each captured sample, in input order."""

    activations: np.ndarray  # [samples, layers, width], float32
    row_ids: np.ndarray  # each sample's index in the input, from 0
    labels: np.ndarray  # 1 if it passed, 0 if it failed, -1 without a verdict
    task_ids: list[str]
    layers: tuple[int, ...]
    pooling: str
    normalized: bool
    model: ModelIdentity
    skipped: dict[int, str]  # why a sample has no activations, by its index in the input

    def save(self, path: PathLike) -> None:
        """Write the arrays to `path` as safetensors, with the other fields as JSON in its metadata."""
        task_indices = {task_id: index for index, task_id in enumerate(dict.fromkeys(self.task_ids))}
        tensors = {
            "activations": self.activations,
            "row_ids": self.row_ids,
            "labels": self.labels,
            "task_indices": np.array([task_indices[task_id] for task_id in self.task_ids], np.int64),
            "layers": np.array(self.layers, np.int64),
        }
        metadata = {
            "format_version": _FORMAT_VERSION,
            "task_ids": list(task_indices),
            "pooling": self.pooling,
            "normalized": self.normalized,
            "model": self.model.model_dump(),
            "skipped": self.skipped,
        }
        with replace_atomically(path) as temporary_path:
            mode = temporary_path.stat().st_mode
            safetensors.numpy.save_file(tensors, temporary_path, {name: json.dumps(v) for name, v in metadata.items()})
            temporary_path.chmod(mode)  # safetensors creates a file that only its owner can read


def capture(
    samples: Sequence[Sample],
    engine: Engine,
    *,
    layers: Sequence[int] | None = None,
    pooling: str = "mean",
    normalize: bool = True,
) -> SampleActivations:
    """Return the activations of each program, read as the model's own reply to its task.

    Args:
        samples: Programs of any tasks. One that is empty, does not parse or is too long is skipped, never truncated.
        engine: The model.
        layers: Layer n is block n's output, and 0 is the first block's input. By default, every block.
        pooling: "mean" over the program's tokens, its "last" token, or the "end" of the reply.
        normalize: Read programs as probes do, without comments. If False, those that do not parse are captured too.

    Raises:
        InputError: A layer or `pooling` is invalid, or no sample can be captured.
    """
    if pooling not in ("mean", "last", "end"):
        raise InputError(f"pooling must be mean, last or end, got {pooling!r}.")
    layers = tuple(sorted(set(layers))) if layers else engine.all_layer_taps.layers
    if not 0 <= layers[0] <= layers[-1] <= engine.layer_count:
        raise InputError(f"layers must be from 0 to {engine.layer_count}, got {list(layers)}.")
    config = ProbeConfig.model_validate({"framing": AS_WRITTEN, "readouts": [pooling], "layers": layers})
    row_ids, passages, skipped = [], [], {}
    for index, sample in enumerate(assign_languages(samples)):
        program = normalize_sample(sample) if normalize else NormalizedCode(extract_sample_code(sample).rstrip())
        if not program.code:
            skipped[index] = program.error or str(FailureReason.EMPTY)
        elif len((passage := build_passage(engine, config, sample.task, program.code)).tokens) > engine.context_length:
            skipped[index] = f"{FailureReason.TOO_LONG}: {len(passage.tokens):,} tokens with the task"
        else:
            row_ids.append(index)
            passages.append(passage)
    if not passages:
        raise InputError(f"No sample can be captured ({skipped.get(0, 'there are none')}). Check the programs.")
    activations = np.empty(0, np.float32)
    for position, result in capture_passages(engine, config, passages):
        if not activations.size:
            activations = np.empty((len(passages), *np.shape(result.states)), np.float32)
        activations[position] = result.states
    captured = [samples[index] for index in row_ids]
    return SampleActivations(
        activations,
        np.array(row_ids, np.int64),
        np.array([-1 if sample.passed is None else sample.passed for sample in captured], np.int8),
        [sample.task.task_id for sample in captured],
        layers,
        pooling,
        normalize,
        ModelIdentity.from_engine(engine),
        skipped,
    )
