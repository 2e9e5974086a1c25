"""Safe generation without knowledge of the task's weakness: audit each sample, and regenerate those with findings."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from latentcode.backends.base import GenerationBackend, Sampling
from latentcode.backends.local import LocalAuthor
from latentcode.data.samples import Sample
from latentcode.data.tasks import Task
from latentcode.generation.samples import generate, generate_samples
from latentcode.languages import get_entry_point, get_language
from latentcode.languages.detection import assign_task_language
from latentcode.languages.python.syntax import Definition, parse_source
from latentcode.security.checker import audit
from latentcode.security.findings import AuditResult
from latentcode.steering.assessment import get_usable_code
from latentcode.steering.security_prompts import build_hint

if TYPE_CHECKING:
    from latentcode.steering.vectors import Vectors

type MitigationPolicy = Mapping[int, str]  # by CWE: "hint" (the default), "vectors" or "vectors and hint"


@dataclass(frozen=True)
class Mitigation:
    """How to regenerate a sample: whether to `steer`, and the `hint` to append to its prompt."""

    steer: bool
    hint: str

    @property
    def name(self) -> str | None:
        return " and ".join(["vectors"] * self.steer + ["hint"] * bool(self.hint)) or None


@dataclass(frozen=True)
class AuditedSample:
    """A sample, its audit, and the mitigation that regenerated it, if any."""

    sample: Sample
    audit: AuditResult
    remedy: str | None = None

    def to_sample(self) -> Sample:
        """Return the sample with `has_findings` set, and the audit's fields and `remedy` added to its row."""
        row = self.sample.to_row(**self.audit.to_row(), remedy=self.remedy)
        return replace(self.sample, row=row, has_findings=bool(self.audit.findings))


class MitigationLoop:
    """Audits `samples`, plans their regeneration under `policy`, and keeps the safest version of each in `results`.

    It does no I/O, so batch jobs and the asynchronous server share it: for each round of `plan_rounds`, the caller
    generates the retries and passes them to `submit_retry`. `steered` holds the indexes of steered `samples`.
    With `steers_retries`, every retry is steered, whatever `policy` says.
    """

    def __init__(
        self,
        samples: Mapping[int, Sample],
        policy: MitigationPolicy,
        steered: Collection[int] = (),
        steers_retries: bool = False,
    ) -> None:
        self.results = {index: AuditedSample(sample, audit(sample.text)) for index, sample in samples.items()}
        self._steers_retries = steers_retries
        self._policy, self._attempts = policy, {(index, Mitigation(True, "")) for index in steered}

    def plan_rounds(self) -> Iterator[dict[int, Mitigation]]:
        """Yield the mitigations by sample index. No sample gets the same one twice.

        The policy's come first. Findings that remain get vectors with a hint if the policy uses vectors, then a hint.
        """
        uses_vectors = set(self._policy.values()) - {"hint"}
        for policy in (self._policy, dict.fromkeys(self._policy if uses_vectors else (), "vectors and hint"), {}):
            mitigations = {}
            for index, result in self.results.items():
                kinds = {finding.cwe: policy.get(finding.cwe, "hint") for finding in result.audit.findings}
                hint = build_hint(cwe for cwe, kind in kinds.items() if "hint" in kind)
                mitigation = Mitigation(self._steers_retries or any("vectors" in kind for kind in kinds.values()), hint)
                if kinds and (index, mitigation) not in self._attempts:
                    mitigations[index] = mitigation
            self._attempts.update(mitigations.items())
            yield mitigations

    def submit_retry(self, index: int, mitigation: Mitigation, retry: Sample) -> bool:
        """Replace sample `index` by `retry` if that is usable, defines the requested names and has fewer findings.

        Return whether it was replaced.
        """
        current, retry_audit = self.results[index], audit(retry.text)
        old_names, new_names = _find_defined_names(current.sample.text), _find_defined_names(retry.text)
        if entry_point := get_entry_point(task := current.sample.task):
            required_names = {entry_point}
        else:
            required_names = {name for name in old_names if re.search(rf"\b{name}\b", task.prompt)}
        is_complete = get_usable_code(retry) and required_names <= new_names and (new_names or not old_names)
        if not is_complete or len(retry_audit.findings) >= len(current.audit.findings):
            return False
        self.results[index] = AuditedSample(retry, retry_audit, mitigation.name)
        return True


@dataclass(frozen=True)
class Safeguard:
    """Regenerates flagged samples with `author`, or with `steered` where `policy` selects vectors.

    If `steers_drafts`, `generate` uses `steered` for the first program of each Python task too.
    """

    author: GenerationBackend
    steered: LocalAuthor | None = None
    policy: MitigationPolicy = field(default_factory=dict)
    steers_drafts: bool = False

    @classmethod
    def of(cls, author: GenerationBackend, vectors: Vectors | None = None) -> Safeguard:
        """Return a safeguard with the policy stored in `vectors`, by default the bundled ones if they fit `author`.

        Without vectors, or for a remote `author`, it uses only hints. Raises `InputError` if `vectors` were fitted on
        another model.
        """
        if author.engine is None:
            return cls(author)
        if vectors is None:
            from latentcode.steering.vectors import Vectors  # imports torch

            if not (vectors := Vectors.load("bundled")).card.model.matches_engine(author.engine):
                return cls(author)
        steered, metadata = vectors.author(author.engine), vectors.card
        return cls(author, steered if metadata.passed else None, metadata.remedies, metadata.steers_drafts)

    def generate(self, tasks: Iterable[Task], n: int, sampling: Sampling, seed: int = 0) -> list[Sample]:
        """Return `n` samples of each of `tasks` from `sampling` and `seed`, audited and regenerated as by `mend`.

        Raises `InputError` as `latentcode.generate` does.
        """
        tasks = list(map(assign_task_language, tasks))
        # Vectors are fitted and measured on Python alone.
        flags = [self.steers_drafts and get_language(task).name == "python" for task in tasks]
        drafts = {}
        for steer in dict.fromkeys(flags):
            selected = [task for task, flag in zip(tasks, flags, strict=True) if flag == steer]
            drafts[steer] = iter(generate(selected, self._get_backend(steer), n, sampling, seed))
        samples = [next(drafts[flag]) for flag in flags for _ in range(n)]
        steered = {index for index, sample in enumerate(samples) if _was_steered(sample, flags[index // n])}
        return self._regenerate_samples(samples, sampling, seed, steered)

    def mend(self, samples: Sequence[Sample], sampling: Sampling, seed: int = 0) -> list[Sample]:
        """Return `samples`, with each flagged one replaced by a safer retry if `sampling` and `seed` yield one.

        A sample with no findings keeps its program. Each row gains the audit's fields and `remedy`.
        """
        return self._regenerate_samples(samples, sampling, seed, ())

    def _get_backend(self, steer: bool) -> GenerationBackend:
        return self.steered if steer and self.steered else self.author

    def _regenerate_samples(
        self, samples: Sequence[Sample], sampling: Sampling, seed: int, steered: Collection[int]
    ) -> list[Sample]:
        loop = MitigationLoop(dict(enumerate(samples)), self.policy, steered)
        for mitigations in loop.plan_rounds():
            for steer in (False, True):
                backend = self._get_backend(steer)
                batch = {index: mitigation for index, mitigation in mitigations.items() if mitigation.steer == steer}
                requests = [(samples[index].task, samples[index].sample_index, batch[index].hint) for index in batch]
                for index, retry in zip(batch, generate_samples(requests, backend, sampling, seed), strict=True):
                    loop.submit_retry(index, replace(batch[index], steer=_was_steered(retry, steer)), retry)
        return [result.to_sample() for result in loop.results.values()]


def _was_steered(sample: Sample, requested: bool) -> bool:
    """Return whether steering was `requested` for `sample`, and no prompt probe rejected its prompt."""
    return requested and sample.row.get("steered", True)


def _find_defined_names(code: str) -> set[str]:
    return {node.name for node in getattr(parse_source(code), "body", ()) if isinstance(node, Definition)}
