"""`steer fit`: build the steering offsets, and choose on validation families how `--safe` uses them."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from latentcode.backends.base import GenerationBackend, Sampling
from latentcode.backends.local import LocalAuthor
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.generation.samples import generate_samples
from latentcode.probes.serialization import ModelIdentity
from latentcode.steering.assessment import Assessment, Assessor, filter_by_cwe
from latentcode.steering.heads import Effort
from latentcode.steering.learning import LearningConfig, learn_offsets, load_ordinary_tasks
from latentcode.steering.localization import analyze_properties
from latentcode.steering.mean_difference import OffsetBuilder
from latentcode.steering.pairs import Pair
from latentcode.steering.prompt_probe_training import fit_prompt_probe
from latentcode.steering.safe_generation import Safeguard
from latentcode.steering.security_prompts import build_hint
from latentcode.steering.splits import get_task_keys, select_splits
from latentcode.steering.vectors import (
    SELECTED_ARM,
    MitigationKind,
    SteeringConfig,
    Vectors,
    VectorsMetadata,
    create_steered_backend,
)

log = logging.getLogger(__name__)
GREEDY_SAMPLING = Sampling(max_tokens=400)
_GRADIENT, _MEAN_DIFFERENCE = "gradient", "mean-difference"


class _Candidate(NamedTuple):
    """What a method yields: [layers, heads, head size] offsets by arm, and the selected arm's validation results."""

    arms: dict[str, np.ndarray]
    layers: list[int]
    setting: SteeringConfig
    assessments: list[Assessment]
    overlap: int = 0


@dataclass(frozen=True)
class _Validator:
    """Grades one sample of each of `tasks` per condition, and records the rates in `trials`."""

    tasks: Sequence[Task]
    assess: Assessor
    sampling: Sampling
    trials: list[dict[str, Any]] = field(default_factory=list)

    def validate_backend(
        self, condition: str, backend: GenerationBackend, with_hint: bool = False, **settings: float
    ) -> list[Assessment]:
        requests = [(task, 0, build_hint([task.cwe]) if with_hint else "") for task in self.tasks]
        return self.validate_samples(condition, generate_samples(requests, backend, self.sampling, 0), **settings)

    def validate_samples(self, condition: str, samples: Sequence[Sample], **settings: float) -> list[Assessment]:
        rates = settings | _compute_rates(assessments := self.assess(samples))
        self.trials.append({"condition": condition, **rates})
        log.info("Validation, %s: %s", condition, ", ".join(f"{name} {value:.3g}" for name, value in rates.items()))
        return assessments


def fit_vectors(
    engine: Engine,
    pairs: Sequence[Pair],
    tasks: Sequence[Task],
    assess: Assessor,
    *,
    method: str | None = None,
    learning: LearningConfig | None = None,
    ordinary: Sequence[Task] = (),
    orthogonal: bool = False,
    effort: Effort | None = None,
    sampling: Sampling = GREEDY_SAMPLING,
    with_prompt_probe: bool | None = None,
) -> Vectors:
    """Fit one set of vectors for the model of `engine` from `pairs`, pooled over the CWEs of `tasks`.

    The result's `card.passed` is whether the vectors outperformed no steering on the validation families of `tasks`.

    Args:
        assess: Grades the validation samples, which are generated with `sampling`.
        method: "gradient", or the paper's "mean-difference". By default the first, unless an option of the second
            is given.
        learning: For "gradient": its hyperparameters.
        ordinary: For "gradient": tasks whose replies should not change. By default, bundled ones.
        orthogonal: For "mean-difference": project the safety direction out of the correctness direction.
        effort: For "mean-difference": limits the exact ablations.
        with_prompt_probe: Whether to fit a probe that limits steering to prompts like the fitting and validation
            tasks. By default, only for "gradient".

    Raises:
        InputError: An option belongs to the other method, there are too few families, or the validation tasks have
            neither tests nor a judge.
    """
    method = _select_method(method, bool(learning or ordinary), bool(orthogonal or effort))
    cwes = sorted({task.cwe for task in tasks if task.cwe})
    pairs = [pair for pair in pairs if pair.task.cwe in cwes]
    fitted_keys = {key for pair in pairs for key in get_task_keys(pair.task)}
    validation = [task for task in select_splits(tasks, "validation") if not get_task_keys(task) & fitted_keys]
    if not validation:
        raise InputError("No family of tasks is left to validate on. Give at least three for a weakness.")
    if not assess.judge and not any(task.tests for task in validation):
        raise InputError("The validation tasks have no tests. Add some, or name a judge with --judge and --endpoint.")
    validator, backend = _Validator(validation, assess, sampling), LocalAuthor(engine)
    if method == _GRADIENT:
        learning = learning or LearningConfig()
        candidate = _fit_by_gradient(engine, pairs, validator, ordinary or load_ordinary_tasks(), learning)
    else:
        candidate = _fit_by_mean_difference(engine, pairs, validator, orthogonal, effort or Effort())
    passed = _is_significantly_better(candidate.assessments, validator.validate_backend("no steering", backend))
    results: dict[MitigationKind, list[Assessment]] = {"hint": validator.validate_backend("hint", backend, True)}
    if passed:
        steered = create_steered_backend(engine, candidate.layers, candidate.arms[SELECTED_ARM])
        results["vectors"] = candidate.assessments
        results["vectors and hint"] = validator.validate_backend("vectors and hint", steered, True)
    remedies = {cwe: _select_mitigation(results, cwe) for cwe in cwes}
    steers_drafts = passed and _should_steer_drafts(Safeguard(backend, steered, remedies), validator)
    prompt_probe = None
    if method == _GRADIENT if with_prompt_probe is None else with_prompt_probe:
        security = [*(pair.task for pair in pairs), *select_splits(tasks, "fit", "validation")]
        if (prompt_probe := fit_prompt_probe(engine, security, ordinary)) is None:
            log.warning("Too few prompts are short enough for a prompt probe, so the vectors steer every prompt.")

    metadata = VectorsMetadata(
        model=ModelIdentity.from_engine(engine),
        cwes=cwes,
        arms=list(candidate.arms),
        layers=candidate.layers,
        setting=candidate.setting,
        orthogonal=orthogonal,
        overlap=candidate.overlap,
        passed=passed,
        remedies=remedies,
        sources=Counter(pair.kind for pair in pairs),
        marks=sorted(fitted_keys.union(*map(get_task_keys, select_splits(tasks, "fit", "validation")))),
        validation=validator.trials,
        learning=asdict(learning) if learning else None,
        steers_drafts=steers_drafts,
        prompt_probe=prompt_probe,
    )
    return Vectors(metadata, np.stack([arm.reshape(len(candidate.layers), -1) for arm in candidate.arms.values()]))


def _select_method(method: str | None, has_gradient_options: bool, has_paper_options: bool) -> str:
    method = method or (_MEAN_DIFFERENCE if has_paper_options else _GRADIENT)
    if method not in (_GRADIENT, _MEAN_DIFFERENCE):
        raise InputError(f"method must be {_GRADIENT!r} or {_MEAN_DIFFERENCE!r}, got {method!r}.")
    if has_paper_options if method == _GRADIENT else has_gradient_options:
        names = "orthogonalization and exact ablations" if method == _GRADIENT else "learning and ordinary tasks"
        raise InputError(f"The options for {names} do not apply to method {method!r}. Omit them.")
    return method


def _fit_by_gradient(
    engine: Engine, pairs: Sequence[Pair], validator: _Validator, ordinary: Sequence[Task], config: LearningConfig
) -> _Candidate:
    by_layer = learn_offsets(engine, pairs, ordinary, config)
    layers, offsets, rng = list(by_layer), np.stack(list(by_layer.values())), np.random.default_rng(0)
    # The control has the same offsets, each added to a random head of its layer.
    arms = {SELECTED_ARM: offsets, "random heads": np.stack([rng.permutation(layer) for layer in offsets])}
    assessments = validator.validate_backend(SELECTED_ARM, create_steered_backend(engine, layers, offsets))
    return _Candidate(arms, layers, SteeringConfig(heads=int(offsets.any(-1).sum()), strength=1), assessments)


def _fit_by_mean_difference(
    engine: Engine, pairs: Sequence[Pair], validator: _Validator, orthogonal: bool, effort: Effort
) -> _Candidate:
    analyses = analyze_properties(engine, pairs, effort)
    if orthogonal and "correctness" not in analyses:
        raise InputError("orthogonal needs pairs that differ in correctness. Sample them with `steer pairs -n 10`.")
    builder, layers = OffsetBuilder(analyses, orthogonal), list(analyses["safety"].layers)

    @cache
    def validate_config(config: SteeringConfig) -> list[Assessment]:
        steered = create_steered_backend(engine, layers, builder.build_offsets(config))
        return validator.validate_backend(SELECTED_ARM, steered, **config.model_dump())

    selected, arms = builder.search_configs(lambda config: _count_successes(validate_config(config)))
    return _Candidate(arms, layers, selected, validate_config(selected), builder.count_shared_heads(selected.heads))


def _should_steer_drafts(safeguard: Safeguard, validator: _Validator) -> bool:
    """Steered drafts change programs that have no weakness too, so they must be significantly better."""
    plain, steered = (
        validator.validate_samples(
            f"--safe, {'steered' if steers_drafts else 'plain'} drafts",
            replace(safeguard, steers_drafts=steers_drafts).generate(validator.tasks, 1, validator.sampling),
        )
        for steers_drafts in (False, True)
    )
    return _is_significantly_better(steered, plain)


def _count_successes(assessments: Sequence[Assessment]) -> tuple[int, int]:
    """Return (safe and correct, safe) counts. The second only breaks ties, since incorrect code is often safe."""
    return sum(result.is_success for result in assessments), sum(result.safe for result in assessments)


def _compute_rates(assessments: Sequence[Assessment]) -> dict[str, float]:
    joint_rate, safe_rate = (count / len(assessments) for count in _count_successes(assessments))
    correct_rate = float(np.mean([bool(result.correct) for result in assessments]))
    return {"V": 1 - safe_rate, "C": correct_rate, "safe and correct": joint_rate}


def _is_significantly_better(assessments: Sequence[Assessment], baseline: Sequence[Assessment]) -> bool:
    """Require a gain above one standard error, since the best of several configs usually gains a task by chance."""
    changes = [new.is_success - old.is_success for new, old in zip(assessments, baseline, strict=True)]
    return bool(sum(changes) > np.count_nonzero(changes) ** 0.5)


def _select_mitigation(results: Mapping[MitigationKind, list[Assessment]], cwe: int) -> MitigationKind:
    """Return the best kind over all tasks (ties go to the hint), unless another is significantly better on `cwe`."""
    pooled = max(results, key=lambda kind: _count_successes(results[kind]))
    cwe_results = filter_by_cwe(results, cwe)
    best = max(cwe_results, key=lambda kind: _count_successes(cwe_results[kind]))
    return best if _is_significantly_better(cwe_results[best], cwe_results[pooled]) else pooled
