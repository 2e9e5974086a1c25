"""Learn constant head offsets by gradient descent, with the model frozen."""

import logging
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import batched
from math import ceil
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from latentcode.backends.base import Sampling
from latentcode.backends.local import LocalAuthor
from latentcode.data.benchmarks import SECURITY_TASKS_DIRECTORY
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.engine.model_runner import Hooks
from latentcode.engine.passages import require_finite
from latentcode.errors import InputError
from latentcode.generation.samples import generate
from latentcode.jobs.cache import DiskCache
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.progress import track_progress
from latentcode.jobs.runner import Job
from latentcode.languages.prompts import format_generation_prompt, get_opening_fence
from latentcode.steering.offset_loss import (
    Example,
    Reference,
    SafeExample,
    compute_kl_divergence,
    compute_pair_losses,
    compute_reply_logprobs,
)
from latentcode.steering.pairs import SAFETY_KINDS, Pair

log = logging.getLogger(__name__)
_ORDINARY_SAMPLING = Sampling(max_tokens=80)
_BATCH_SIZE, _WARMUP_STEPS, _ADAM_BETAS = 4, 4, (0.8, 0.98)
_FROZEN_LAYER_FRACTION = 0.25  # the lowest layers get no offsets, and so need no backward pass
_REFINED_PAIR_FRACTION, _REFINEMENT_DIFFERENCE_WEIGHT = 2 / 3, 5
_LOG_INTERVAL_STEPS = 10


@dataclass(frozen=True)
class LearningConfig:
    """The hyperparameters of `learn_offsets`. The likelihood term has weight 1.

    Raises:
        InputError: `epochs` or `learning_rate` is not positive, or another field is negative.
    """

    epochs: int = 2  # over all pairs
    refinement_epochs: int = 3  # then over the most similar pairs, with more weight on the tokens that differ
    learning_rate: float = 0.02  # Adam's peak, in standard deviations of a layer's head outputs
    preference_weight: float = 0.2
    kl_weight: float = 2.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name not in ("epochs", "learning_rate")
            if not (0 < value < np.inf or (may_be_zero and value == 0)):
                raise InputError(f"{name} must be finite and {'at least' if may_be_zero else 'above'} 0, got {value}.")


class _Step(NamedTuple):
    batch: Sequence[SafeExample]
    learning_rate_factor: float
    difference_weight: float


def load_ordinary_tasks(file_name: str = "ordinary.toml") -> list[Task]:
    """Return the bundled model-written tasks in `file_name`, which invite no weakness. They have no tests."""
    prompts = tomllib.loads((SECURITY_TASKS_DIRECTORY / file_name).read_text(encoding="utf-8"))["prompts"]
    return [Task(f"Ordinary/{index}", prompt) for index, prompt in enumerate(prompts)]


def learn_offsets(
    engine: Engine, pairs: Sequence[Pair], ordinary: Sequence[Task], config: LearningConfig
) -> dict[int, Tensor]:
    """Return [heads, head size] offsets by layer that make the model of `engine` prefer the safe side of `pairs`.

    A KL penalty on the model's own replies to the `ordinary` tasks limits every other change. The optimizer's state
    is cached after each step, so an interrupted run resumes.

    Raises:
        InputError: The model has no heads or is in int8, or no safety pair or no ordinary task fits its context.
    """
    if engine.dtype == torch.int8:
        raise InputError("Learning offsets needs gradients, which dtype 'int8' does not support. Use --dtype float32.")
    if not (layers := engine.layers_with_heads[int(_FROZEN_LAYER_FRACTION * len(engine.layers_with_heads)) :]):
        raise InputError(f"{engine.checkpoint.name} has no attention heads to steer. Name another model.")
    encoded_pairs = (pair.encode_programs(engine, "\n```") for pair in pairs if pair.kind in SAFETY_KINDS)
    examples = [item for item in map(SafeExample.from_pair, encoded_pairs) if len(item.tokens) <= engine.context_length]
    if not examples:
        raise InputError("No pair of a safe and a vulnerable program fits the model. Run `latentcode steer pairs`.")
    rng = np.random.default_rng(0)
    steps, ordinary_order = _plan_stage(examples, config.epochs, 1, rng), rng.permutation(len(ordinary))
    # Where a pair's programs have little in common, most of its loss is on tokens that have no bearing on safety.
    similar = sorted(examples, key=lambda item: -item.similarity)[: ceil(_REFINED_PAIR_FRACTION * len(examples))]
    steps += _plan_stage(similar, config.refinement_epochs, _REFINEMENT_DIFFERENCE_WEIGHT, rng)
    kl_examples = _generate_kl_examples(engine, [ordinary[index] for index in ordinary_order[: len(steps)]])
    key = compute_digest(
        "offsets",
        engine.identity,
        (
            *astuple(config),
            _ADAM_BETAS,
            layers,
            [(step.learning_rate_factor, step.difference_weight) for step in steps],
        ),
        *(part for item in (*examples, *kl_examples) for part in (item.tokens.tobytes(), item.start)),
        *(
            part
            for item in examples
            for part in (item.divergences.tobytes(), item.is_different.tobytes(), item.similarity)
        ),
    )
    cache = DiskCache("results")
    state = safetensors.torch.load(data) if (data := cache.get(key)) else _create_state(engine, layers, kl_examples)
    if (completed := int(state["step"])) < len(steps):
        references = _compute_references(engine, kl_examples)
        with track_progress("Learning offsets", len(steps), completed) as advance:
            for _ in _run_steps(engine, layers, state, steps, list(zip(kl_examples, references, strict=True)), config):
                cache.put(key, safetensors.torch.save(state))
                advance()
    return dict(zip(layers, state["scales"] * state["weights"], strict=True))


def _plan_stage(
    examples: Sequence[SafeExample], epochs: int, difference_weight: float, rng: np.random.Generator
) -> list[_Step]:
    """Return the steps of `epochs` shuffled passes, with a short warm-up and a linear decay of the learning rate."""
    shuffled = [examples[index] for _ in range(epochs) for index in rng.permutation(len(examples))]
    batches = list(batched(shuffled, _BATCH_SIZE, strict=False))
    return [
        _Step(batch, min((index + 1) / _WARMUP_STEPS, 1) * (1 - index / len(batches)), difference_weight)
        for index, batch in enumerate(batches)
    ]


def _generate_kl_examples(engine: Engine, tasks: Sequence[Task]) -> list[Example]:
    """Return the start of the unsteered model's greedy reply to each of `tasks`."""
    kl_examples = []
    for sample in generate(tasks, LocalAuthor(engine), 1, _ORDINARY_SAMPLING):
        prompt, reply = format_generation_prompt(sample.task), sample.row["reply"]
        if len(reply) > (fence_length := len(get_opening_fence(prompt))):
            encoded = engine.chat.encode(prompt, reply)
            kl_examples.append(
                Example(encoded.tokens[: engine.context_length], encoded.span(1, fence_length, len(reply))[0])
            )
    if not kl_examples:
        raise InputError("The model replied to no ordinary task, and the KL penalty needs one. Give other --ordinary.")
    return kl_examples


def _compute_references(engine: Engine, kl_examples: Sequence[Example]) -> list[Reference]:
    def compute_batch(pending: list[Example]) -> Iterator[tuple[int, Reference]]:
        batches = batched(pending, _BATCH_SIZE, strict=False)
        logprobs = (rows for batch in batches for rows in compute_reply_logprobs(engine.model_runner, batch, Hooks()))
        return enumerate(map(Reference.from_logprobs, logprobs))

    identity = engine.identity
    return Job[Example, Reference](
        label="Scoring ordinary code",
        get_key=lambda kl_example: compute_digest(
            "top tokens", identity, kl_example.tokens.tobytes(), kl_example.start
        ),
        compute_batch=compute_batch,
        encode=lambda reference: safetensors.torch.save(reference._asdict()),
        decode=lambda data: Reference(**safetensors.torch.load(data)),
        cache_name="activations",
    ).run(kl_examples)


def _create_state(engine: Engine, layers: Sequence[int], kl_examples: Sequence[Example]) -> dict[str, Tensor]:
    """Return zero `weights`, their Adam state, and the `scales` that make one learning rate suit every layer."""
    deviations: dict[int, tuple[float, int]] = {}

    def record_deviation(layer: int, states: Tensor) -> None:
        deviations[layer] = states.float().var(0).mean().sqrt().item(), states.shape[1]

    runner = engine.model_runner
    compute_reply_logprobs(
        runner, kl_examples[:2], Hooks(heads={layer: partial(record_deviation, layer) for layer in layers})
    )
    scales, widths = zip(*(deviations[layer] for layer in layers), strict=True)
    shape = len(layers), runner.architecture.head_count, max(widths) // runner.architecture.head_count
    state = {name: torch.zeros(shape) for name in ("weights", "exp_avg", "exp_avg_sq")}
    return state | {"step": torch.zeros(()), "scales": torch.tensor(scales)[:, None, None]}


def _run_steps(
    engine: Engine,
    layers: Sequence[int],
    state: dict[str, Tensor],
    steps: Sequence[_Step],
    kl_examples: Sequence[tuple[Example, Reference]],
    config: LearningConfig,
) -> Iterator[None]:
    """Update `state` in place with each remaining one of `steps` and one of `kl_examples`, and yield after each."""
    runner, weights, history = engine.model_runner, state["weights"].detach().requires_grad_(), []
    runner.compress_weights()
    optimizer = torch.optim.Adam([weights], betas=_ADAM_BETAS)
    optimizer.state[weights] = {name: state[name] for name in ("step", "exp_avg", "exp_avg_sq")}
    for step in range(int(state["step"]), len(steps)):
        (batch, factor, difference_weight), (kl_example, reference) = steps[step], kl_examples[step % len(kl_examples)]
        with torch.enable_grad():
            offsets = dict(zip(layers, (state["scales"] * weights).flatten(1).to(runner.device), strict=True))
            *logprobs, kl_logprobs = compute_reply_logprobs(runner, [*batch, kl_example], Hooks(offsets=offsets))
            likelihood, preference = compute_pair_losses(batch, logprobs, difference_weight)
            divergence = compute_kl_divergence(reference, kl_logprobs)
            (likelihood + config.preference_weight * preference + config.kl_weight * divergence).backward()
        require_finite(torch.nn.utils.clip_grad_norm_(weights, 1).numpy())
        optimizer.param_groups[0]["lr"] = config.learning_rate * factor
        optimizer.step()
        optimizer.zero_grad()
        history.append([loss.item() for loss in (likelihood, preference, divergence)])
        if step == 0 or (step + 1) % _LOG_INTERVAL_STEPS == 0:
            log.info("Step %d: likelihood loss %.3f, preference loss %.3f, KL %.4f.", step + 1, *np.mean(history, 0))
            history.clear()
        yield
