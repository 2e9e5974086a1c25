"""Read SWE-bench prediction files, and the issues that they answer."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

from pydantic import BaseModel, ConfigDict

from latentcode.data.input_file import InputFile
from latentcode.data.io import PathLike, Row, read_rows, validate_row
from latentcode.errors import InputError
from latentcode.patches.candidates import Patch


class Issue(BaseModel):
    """The fields of a SWE-bench instance that ranking uses."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    instance_id: str
    problem_statement: str
    base_commit: str | None = None


class _Prediction(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    instance_id: str
    model_patch: str | None
    model_name_or_path: str | None = None


def load_issues(paths: Sequence[PathLike]) -> dict[str, Issue]:
    """Return the issues in `paths` by instance id. Raises `InputError` for an invalid row."""
    issues = (validate_row(Issue, row, location) for path in paths for location, row in read_rows(path))
    return {issue.instance_id: issue for issue in issues}


def load_predictions(path: PathLike) -> list[Patch]:
    """Return the predictions in `path`: JSON Lines, a JSON list, or a JSON object by instance id.

    Each patch's `row` is its prediction. Raises `InputError` for an invalid row or an empty file.
    """
    patches = []
    for location, row in _flatten_predictions(read_rows(path), path):
        prediction = validate_row(_Prediction, row, location)
        name = prediction.model_name_or_path or os.fspath(path)
        patches.append(Patch(name, prediction.model_patch or "", row))
    if not patches:
        raise InputError(f"{path} has no predictions. Each row needs 'instance_id' and 'model_patch'.")
    return patches


def is_prediction_file(path: PathLike) -> bool:
    """Return whether `path` is a regular file whose first row has a `model_patch`."""
    if not os.path.isfile(path):
        return False
    try:
        with InputFile(path) as file, closing(_flatten_predictions(file.read_rows(), path)) as rows:
            return "model_patch" in next(rows, ("", {}))[1]
    except InputError:
        return False


def _flatten_predictions(rows: Iterable[tuple[str, Row]], path: PathLike) -> Generator[tuple[str, Row]]:
    for location, row in rows:
        if row and all(isinstance(value, dict) and "model_patch" in value for value in row.values()):
            yield from ((f"{path}, '{key}'", {"instance_id": key, **value}) for key, value in row.items())
        else:
            yield location, row
