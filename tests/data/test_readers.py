import gzip
import json
import os
import tempfile
from datetime import date, datetime, timedelta
from decimal import Decimal
from io import BytesIO
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentcode import InputError, load_samples, load_tasks, write_rows
from latentcode.data import benchmarks, io

TASK = {"task_id": "t", "prompt": "Añade 一"}
MBPP = {"task_id": 2, "text": "Add.", "code": "def add(a, b): return a + b", "test_list": ["assert add(1, 1) == 2"]}
BIGCODEBENCH = {
    "task_id": "BigCodeBench/0",
    "complete_prompt": "complete",
    "instruct_prompt": "instruct",
    "test": "",
    "code_prompt": "def task_func():\n",
    "entry_point": "task_func",
    "canonical_solution": "    return 1",
}
ROWS = [{"task_id": 7, "solution": "é = '\u2028'", "extra": [1]}, {"task_id": "8", "completion": "y"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.jsonl", LINES.encode()),
        ("with a space.jsonl", LINES.rstrip().encode("utf-8-sig")),
        ("powershell.jsonl", LINES.encode("utf-16")),
        ("windows.jsonl", LINES.replace("\n", "\r\n\r\n").encode()),
        ("array.json", json.dumps(ROWS, indent=2).encode()),
        ("packed.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),  # a time would differ by test worker
    ],
)
def test_read_rows_accepts_common_encodings_and_formats(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [row for _, row in io.read_rows(tmp_path / name)] == ROWS


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers() | st.none())))
def test_rows_survive_a_round_trip(rows):
    with tempfile.TemporaryDirectory() as directory:
        write_rows(path := Path(directory, "rows.jsonl.gz"), rows)
        assert [row for _, row in io.read_rows(path)] == rows


@pytest.mark.parametrize(
    ("third_line", "message"),
    [
        (b'{"task_id": "t", "solution": "x', "line 3: this is not valid JSON"),
        (b"17", "line 3: expected an object"),
        (b'{"solution": "x"}', "line 3: no 'task_id' field"),
        (b'{"task_id": "t", "text": "x"}', "line 3: no 'solution' or 'completion'"),
        (b'{"task_id": "t", "solution": {"x": 1}}', "line 3: 'solution' is unusable"),
        (b'{"task_id": "Mbpp/2", "solution": "x"}', r"line 3: no task 'Mbpp/2' in .*--tasks mbpp\+"),
        (b'{"task_id": "caf\xe9"}', "line 3: this is not UTF-8"),
        (b"[" * 10**5, "line 3: a value is nested too deeply"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_row_is_named_by_file_and_line(write_jsonl, tmp_path, third_line, message):
    (tmp_path / "samples.jsonl").write_bytes(b'{"task_id": "t", "solution": "x"}\n\n' + third_line + b"\n")
    with pytest.raises(InputError, match="samples.jsonl, " + message):
        load_samples(tmp_path / "samples.jsonl", load_tasks(write_jsonl("tasks.jsonl", [TASK])))


def test_source_files_decode_as_python_does(tmp_path):
    (tmp_path / "old.py").write_bytes("# coding: latin-1\r\nx = 'é'\r\n".encode("latin-1"))
    assert io.read_text(tmp_path / "old.py") == "# coding: latin-1\nx = 'é'\n"
    (tmp_path / "task.md").write_bytes("# Run-length encoding: é\r\n".encode("utf-8-sig"))
    assert io.read_text(tmp_path / "task.md") == "# Run-length encoding: é\n"


def test_read_text_applies_size_limit_after_decompression(tmp_path):
    (tmp_path / "bomb.py.gz").write_bytes(gzip.compress(bytes(3 * 2**20)))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        io.read_text(tmp_path / "bomb.py.gz")


def test_atomic_replace_preserves_symlink_and_rolls_back_on_failure(tmp_path):
    (target := tmp_path / "out").write_text("old")
    os.symlink(target, link := tmp_path / "link")
    with pytest.raises(KeyboardInterrupt), io.replace_atomically(link) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert target.read_text() == "old" and len(os.listdir(tmp_path)) == 2
    write_rows(link, [{}])
    assert link.is_symlink() and target.read_text() == "{}\n"


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        *((label, True) for label in ("pass", " PASSED ", "True", "yes", 1, 1.0, "correct")),
        *((label, False) for label in ("fail", "Failed", "FALSE", 0, "wrong_answer", "timeout")),
        *((label, None) for label in ("", None, float("nan"), "cannot judge")),
    ],
)
def test_load_samples_parses_verdict_labels(write_jsonl, label, expected):
    path = write_jsonl("s.jsonl", [{"task_id": "t", "solution": "x", "passed": label}])
    assert load_samples(path, load_tasks(write_jsonl("t.jsonl", [TASK])))[0].passed is expected


@pytest.mark.parametrize("label", ["maybe", 0.5, [True]])
def test_load_samples_rejects_unknown_verdict_label(write_jsonl, label):
    path = write_jsonl("s.jsonl", [{"task_id": "t", "solution": "x", "passed": label}])
    with pytest.raises(InputError, match=r"line 1: 'passed' .*expected true, false"):
        load_samples(path, load_tasks(write_jsonl("t.jsonl", [TASK])))


@pytest.mark.parametrize(
    ("task_id", "sample_id", "expected"), [(7, 7.0, "7"), (7.0, 7, "7"), ("7", "7.0", "7"), ("7.0", "7.0", "7.0")]
)
def test_load_samples_matches_float_task_id(write_jsonl, task_id, sample_id, expected):
    tasks = load_tasks(write_jsonl("t.jsonl", [{"task_id": task_id, "prompt": "p"}]))
    assert (
        load_samples(write_jsonl("s.jsonl", [{"task_id": sample_id, "solution": "x"}]), tasks)[0].task.task_id
        == expected
    )


def test_read_rows_converts_parquet_values_that_json_lacks(tmp_path):
    columns = {
        "date": ([date(2024, 1, 2)], "2024-01-02"),
        "time": ([datetime(2024, 1, 2, 3, 4, 5)], "2024-01-02T03:04:05"),
        "nanoseconds": (pyarrow.array([1], pyarrow.timestamp("ns")), "1970-01-01T00:00:00.000000001"),
        "duration": ([timedelta(seconds=90)], "PT1M30S"),
        "decimal": ([Decimal("1.10")], "1.10"),
        "text": (["é".encode()], "é"),
        "binary": ([b"\xff\x00"], "/wA="),
        "floats": ([[float("nan"), float("-inf"), 0.5]], [None, "-Infinity", 0.5]),
        "nested": ([{"dates": [date(2024, 1, 2)]}], {"dates": ["2024-01-02"]}),
    }
    table = pyarrow.table({name: values for name, (values, _) in columns.items()})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    [(_, row)] = io.read_rows(tmp_path / "rows.parquet")
    assert json.loads(json.dumps(row, allow_nan=False)) == {name: expected for name, (_, expected) in columns.items()}


def test_read_rows_names_parquet_column_that_cannot_be_converted(tmp_path):
    table = pyarrow.table({"far": pyarrow.array([2**30], pyarrow.date32())})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    with pytest.raises(InputError, match="column 'far' of type date32"):
        list(io.read_rows(tmp_path / "rows.parquet"))


def test_numeric_mbpp_id_resolves_to_prefixed_id(write_jsonl):
    mbpp = write_jsonl("mbpp.jsonl", [MBPP])
    assert load_tasks(mbpp).get_task("2", "here").task_id == "Mbpp/2"
    sanitized = {"prompt" if name == "text" else name: value for name, value in MBPP.items()}
    assert "Mbpp/2" in load_tasks(write_jsonl("sanitized.jsonl", [sanitized])).get_task("2", "here").task_keys


def test_get_task_rejects_id_in_two_sources(write_jsonl):
    mbpp, custom = write_jsonl("mbpp.jsonl", [MBPP]), write_jsonl("custom.jsonl", [{"task_id": 2, "prompt": "Other."}])
    with pytest.raises(InputError, match="ambiguous"):
        load_tasks(mbpp, custom).get_task("2", "here")


def test_load_tasks_rejects_duplicate_id(write_jsonl):
    with pytest.raises(InputError, match="line 2: task 't' appears twice"):
        load_tasks(write_jsonl("twice.jsonl", [TASK, TASK]))


def test_tasks_loaded_twice_are_equal_and_differ_by_oracle_data(write_jsonl):
    row = {"task_id": "t", "prompt": "p", "entry_point": "f", "base_input": [[1]], "plus_input": []}
    tasks = [
        task for plus in ([], [], [[2]]) for task in load_tasks(write_jsonl("t.jsonl", [row | {"plus_input": plus}]))
    ]
    assert tasks[0] == tasks[1] != tasks[2] and len(set(tasks)) == 2


def test_load_samples_fills_typed_state_from_row(write_jsonl):
    row = {"task_id": "t", "solution": "x"}
    path = write_jsonl("s.jsonl", [row, row | {"stopped": "cut off", "sample": 3, "findings": [{"cwe": 94}]}])
    samples = load_samples(path, load_tasks(write_jsonl("t.jsonl", [TASK])))
    states = [(sample.stop_reason, sample.sample_index, sample.has_findings) for sample in samples]
    assert states == [(None, 0, False), ("cut off", 3, True)]


def test_load_samples_flattens_harness_result_files(write_jsonl):
    question = {"question_id": "q", "question_content": "Print."}
    tasks = load_tasks(write_jsonl("tasks.jsonl", [TASK, BIGCODEBENCH, question]))
    results = {
        "t": [{"solution": "a", "base_status": "pass", "plus_status": status} for status in ("pass", "fail")],
        "BigCodeBench/0": [{"solution": "def task_func():\n\n    pass\nreal", "status": "timeout"}],
    }
    rows = [{"eval": results}, {**question, "code_list": ["c"], "graded_list": [True]}]
    samples = load_samples(write_jsonl("big_eval_results.json", rows), tasks)
    assert [(sample.text, sample.passed) for sample in samples] == [
        ("a", True),
        ("a", False),
        ("real", False),
        ("c", True),
    ]
    assert samples[0].author == "big"


def test_load_samples_rejects_references_in_solution_column(write_jsonl):
    tasks = [{"task_id": n, "prompt": "p", "canonical_solution": f"x = {n}"} for n in range(8)]
    rows = [{"task_id": n, "solution": f"x = {n}", "completion": "y = 0"} for n in range(8)]
    with pytest.raises(InputError, match="8 of 8 programs are the task's reference"):
        load_samples(write_jsonl("s.jsonl", rows), load_tasks(write_jsonl("t.jsonl", tasks)))


def test_benchmark_download_is_cached_only_when_complete(start_http_server, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([BIGCODEBENCH]), table := BytesIO())
    responses = [
        (200, table.getvalue()[:50], {"Content-Length": 999}),
        (200, b"<html>Please log in</html>", {}),
        (302, b"", {"Location": "/moved"}),
        (200, table.getvalue(), {}),
    ]
    monkeypatch.setitem(
        benchmarks.BENCHMARK_URLS, "bigcodebench", [start_http_server(lambda _: responses.pop(0)) + "/v1.parquet"]
    )
    for message in ("could not be downloaded", "was damaged"):
        with pytest.raises(InputError, match=message):
            load_tasks("bigcodebench")
    assert [task.prompt for name in ("bigcodebench", "bigcodebench:instruct") for task in load_tasks(name)] == [
        "complete",
        "instruct",
    ]


def test_every_published_file_loads(external_data_directory):
    directory = external_data_directory / "tasks"
    tasks = load_tasks(*(next(directory.glob(name)) for name in ("HumanEvalPlus*", "MbppPlus*", "BigCode*")))
    assert len(tasks) == 164 + 378 + 1140
    assert len(load_tasks(directory / "HumanEval.jsonl.gz", directory / "mbpp-full.jsonl.gz")) == 164 + 974
    benchmark_names = {"humaneval", "mbpp", "bigcodebench", "livecodebench"}
    paths = [path for name in benchmark_names for path in (external_data_directory / "samples" / name).iterdir()]
    assert {path.parent.name for path in paths} == benchmark_names
    for path in paths:
        samples = load_samples(path, load_tasks(path) if path.parent.name == "livecodebench" else tasks)
        assert len(samples) >= 160
        assert "eval" not in path.name or {sample.passed for sample in samples} == {True, False}
