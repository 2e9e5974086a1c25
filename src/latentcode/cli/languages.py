"""The `--language` option."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from latentcode.cli.output import print_status

if TYPE_CHECKING:
    from latentcode.data.samples import Sample


def resolve_languages(samples: Sequence[Sample], language: str | None) -> list[Sample]:
    """Return `samples` with `language`, or else the inferred one, on their tasks. Report those without a grammar."""
    from latentcode.languages.detection import assign_languages, list_plain_text_languages

    samples = assign_languages(samples, language)
    for title in list_plain_text_languages(samples):
        print_status(f"{title} is ranked as plain text: its syntax is not checked, and comments affect the scores.")
    return samples
