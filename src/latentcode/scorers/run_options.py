"""The settings of ranking by execution. They stand apart so that ranking without it imports none of the search."""

from collections.abc import Sequence
from dataclasses import dataclass

from latentcode.backends.base import GenerationBackend
from latentcode.errors import InputError
from latentcode.sandbox.pool import Sandbox


@dataclass(frozen=True)
class RunOptions:
    """How candidates are run for ranking.

    Attributes:
        sandbox: An open sandbox. By default one is started for each call.
        input_backend: A model that writes more inputs. Its expected values are never used.
        expectations: Statements that a correct program satisfies, such as `f([]) == 0` or `f(-1) raises ValueError`.
        seed: The same seed gives the same inputs.
    """

    sandbox: Sandbox | None = None
    input_backend: GenerationBackend | None = None
    expectations: Sequence[str] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        from latentcode.differential.examples import parse_expectation

        if isinstance(self.expectations, str):
            raise InputError("expectations must be a list of statements, got one string.")
        unread = (source for source in self.expectations if not parse_expectation(source))
        if invalid := [source for source in unread if not parse_expectation(source, "javascript")]:
            raise InputError(
                f"The expectation {invalid[0]!r} checks nothing. Write it like f([]) == 0 or f(-1) raises ValueError."
            )
