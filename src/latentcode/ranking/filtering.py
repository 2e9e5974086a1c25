"""Select the tasks and programs that a scorer is evaluated on."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from latentcode.data.samples import Sample
from latentcode.errors import InputError
from latentcode.probes.probe import Probe
from latentcode.scorers.base import group_indices_by_task

log = logging.getLogger(__name__)


def select_unseen_groups(samples: Sequence[Sample], probes: Iterable[Probe]) -> list[list[Sample]]:
    """Return the graded `samples` of each task that none of `probes` was fitted on.

    Raises `InputError` if no sample is graded.
    """
    if not (graded := [sample for sample in samples if sample.passed is not None]):
        raise InputError("No sample has a verdict in 'passed'. Run `latentcode grade` on them first.")
    indices_by_task = group_indices_by_task(graded)
    tasks = list(indices_by_task)
    for probe in probes:
        tasks = probe.filter_unseen_tasks(tasks)
    if seen_count := len(indices_by_task) - len(tasks):
        log.warning("Excluded %d of %d tasks, because the probe was fitted on them.", seen_count, len(indices_by_task))
    return [[graded[index] for index in indices_by_task[task]] for task in tasks]


def find_distinct_programs(samples: Sequence[Sample], codes: Sequence[str]) -> np.ndarray:
    """Return a mask that keeps one of `samples` for each task, verdict and normalized code in `codes`."""
    rows = {(sample.task, codes[row] or sample.text, sample.passed): row for row, sample in enumerate(samples)}
    return np.isin(np.arange(len(samples)), list(rows.values()))
