"""Synthetic tasks and samples that even a tiny random model can separate: every wrong program subtracts."""

import random

import numpy as np

from latentcode import Sample, Task
from latentcode.probes.serialization import ModelIdentity


def create_tasks(count, prefix="t"):
    return [
        Task(
            f"{prefix}{n}",
            f"Add {n} to x ({prefix}).",
            f"assert f(1) == {n + 1}",
            "f",
            f"def f(x):\n    return x + {n}\n",
        )
        for n in range(1, count + 1)
    ]


def create_samples(count, prefix="t"):
    rng = random.Random(prefix)
    return [
        Sample(
            task,
            f"def f({name}):\n    return {rng.randint(1, 9)} {sign} {name} {sign} {n}",
            sign == "+",
            f"author{n % 2}",
        )
        for task in create_tasks(count, prefix)
        for n, (sign, name) in enumerate(zip("++----", rng.sample("abcdxyz", 6), strict=True))
    ]


def build_task_rows(tasks):
    names = ("task_id", "prompt", "tests", "entry_point", "canonical_solution")
    return [{name: getattr(task, name) for name in names} for task in tasks]


def build_sample_rows(samples):
    return [sample.to_row(passed=sample.passed) for sample in samples]


def create_random_vectors(engine, strength=1.0):
    from latentcode.steering.vectors import SteeringConfig, Vectors, VectorsMetadata

    metadata = VectorsMetadata(
        model=ModelIdentity.from_engine(engine),
        cwes=[94],
        arms=["vectors"],
        layers=[1, 2, 3],
        setting=SteeringConfig(heads=12, strength=strength),
        orthogonal=False,
        overlap=0,
        passed=True,
        remedies={},
        sources={},
        marks=[],
        validation=[],
    )
    width = 4 * max(getattr(config, "head_dim", 8) for config in engine.config.per_layer_config)
    return Vectors(metadata, strength * np.random.default_rng(0).normal(size=(1, 3, width)).astype(np.float32))
