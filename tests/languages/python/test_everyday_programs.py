"""Ordinary programs of many styles come out of any presentation whole."""

import tomllib
from pathlib import Path

import pytest

from latentcode import Sample, Task
from latentcode.languages import normalize_sample
from latentcode.languages.python.normalization import normalize_code

PATHS = sorted((Path(__file__).parents[3] / "training/everyday").glob("*.toml"))
PRESENTATIONS = ["{}", "Sure:\n```python\n{}```\nThat is all.", "Here is the code:\n\n{}\nIt handles every case."]


def test_corpus_is_present():
    assert len(PATHS) > 20


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_program_is_extracted_whole_from_each_presentation(path):
    for index, row in enumerate(tomllib.loads(path.read_text())["task"]):
        code = row["program"][index % 5]["code"]
        task = Task(row["id"], row["prompt"], entry_point=row["entry_point"] if index % 2 else None)
        expected = normalize_code(code, row["entry_point"]).code
        for presentation in PRESENTATIONS:
            extracted = normalize_sample(Sample(task, presentation.replace("{}", code))).code
            assert normalize_code(extracted, row["entry_point"]).code == expected, (row["id"], presentation)
