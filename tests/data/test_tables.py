"""Tables as spreadsheets, pandas and data sets save them."""

import csv
import gzip
import json
import tempfile
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentcode import InputError, load_samples, load_tasks, write_rows
from latentcode.data import sample_table
from latentcode.data.delimited import escape_formula, unescape_formula
from latentcode.data.io import read_rows
from latentcode.data.output_columns import RANK_COLUMNS
from latentcode.data.sample_table import SampleTable

CODE = 'def f(a, b):\n\treturn "é; ok"\n'
CELL = '"' + CODE.replace('"', '""') + '"'
USER, ASSISTANT = {"role": "user", "content": "Add."}, {"role": "assistant", "content": "x = 1"}


def load_rows(path):
    return [row for _, row in read_rows(path)]


def score_by_length(samples, _):
    return [{"score": float(len(sample.text)), "rank": 1, "evidence": {"terms": {"a": 1}}} for sample in samples]


def process_file(path, output, process=score_by_length):
    with SampleTable(RANK_COLUMNS) as table:
        table.add_file(path)
        table.process_batches(process)
        table.write_results(output)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("comma.csv", f"Prompt,Solution\nAdd.,{CELL}".encode()),
        ("semicolon.csv", f"Prompt;Solution\r\nAdd.;{CELL}\r\n".encode("utf-8-sig")),
        ("hint.csv", f"sep=;\nPrompt;Solution\nAdd.;{CELL}\n".encode()),
        ("title.csv", f'"Answers, week 3",,\n,,\nPrompt, Solution ,\n,,\nAdd.,{CELL},\n,,\n'.encode()),
        ("one-word title.csv", f"Responses\nPrompt,Solution\nAdd.,{CELL}".encode()),
        ("unicode.txt", f"Prompt\tSolution\r\nAdd.\t{CELL}\r\n".encode("utf-16")),
        ("packed.tsv.gz", gzip.compress(f"Prompt\tSolution\nAdd.\t{CELL}\n".encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_rows_accepts_spreadsheet_dialects(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert load_rows(tmp_path / name) == [{"Prompt": "Add.", "Solution": CODE}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('prompt,solution\na,"x\ny"\nb,f(1, 2)\n', "line 4: 3 cells, and the header has 2"),
        ('prompt,solution\na,"x = 1\n', "line 2: this row is malformed"),
        ("prompt,solution,prompt\na,b,c\n", "column 'prompt' appears twice"),
        ("prompt,solution\na,b\n,c\n", "line 3: 'prompt' is blank"),
        ("prompt,mine\na,b\n", "--column solution=NAME. The columns are: prompt, mine"),
        ("prompt,solution,response\na,b,c\n", "both 'solution' and 'response'"),
        ("prompt,responses\na,['x' 'y']\n", "has no commas"),
        ("prompt,solution\n", "holds no samples"),
        ("", "holds no samples"),
    ],
)
def test_load_samples_names_the_fault_in_a_csv_file(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_samples(tmp_path / "a.csv")


def test_csv_column_is_typed_only_if_its_text_is_kept(tmp_path):
    text = 'id,count,price,flag,list\r\n007,3,1.50,True,"[1, 2]"\r\n8,,-2.5,False,[]\r\n'
    (tmp_path / "a.csv").write_bytes(text.encode())
    rows = load_rows(tmp_path / "a.csv")
    assert rows[0] == {"id": "007", "count": 3, "price": "1.50", "flag": True, "list": [1, 2]}
    write_rows(tmp_path / "b.csv", rows)
    assert (tmp_path / "b.csv").read_bytes() == text.encode()


def test_csv_output_has_no_formula_and_reads_back_unchanged(tmp_path):
    texts = ["=HYPERLINK(1)", "@cache\ndef f(): pass", "\t+cmd", "-1+1", "'=a", "'''- doc'''"]
    write_rows(tmp_path / "a.csv", rows := [{"solution": text, "=name": -0.5} for text in texts])
    with open(tmp_path / "a.csv", newline="") as file:
        header, *records = csv.reader(file)
    assert header[1] == "'=name" and all(text[0] == "'" and number == "-0.5" for text, number in records)
    assert records[-1][0] == texts[-1] and load_rows(tmp_path / "a.csv") == rows


@given(st.text("' =-1a\t", max_size=7))
def test_unescape_formula_inverts_escape_formula(text):
    assert unescape_formula(escape_formula(text)) == text


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.parquet"])
@given(st.lists(st.text(), min_size=1, max_size=4))
def test_programs_survive_a_round_trip(name, texts):
    rows = [{"prompt": "p", "solution": text} for text in (*texts, "x")]
    with tempfile.TemporaryDirectory() as directory:
        write_rows(path := Path(directory, name), rows)
        assert load_rows(path) == rows


def test_parquet_output_has_one_type_for_a_column_that_changes_late(tmp_path):
    rows = [{"number": 1, "nested": {"terms": {}}, "mixed": 1}] * 5000
    write_rows(tmp_path / "a.parquet", [*rows, {"number": 0.5, "nested": {"terms": {"a": 1}}, "mixed": "x", "new": {}}])
    first, *_, last = load_rows(tmp_path / "a.parquet")
    assert first == {"number": 1, "nested": {"terms": {"a": None}}, "mixed": "1", "new": None}
    assert last == {"number": 0.5, "nested": {"terms": {"a": 1}}, "mixed": "x", "new": "{}"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"PROMPT": "Add.", "Response": "x = 1"}, ["x = 1"]),
        ({"Question": "Add.", "Code": "x = 1"}, ["x = 1"]),
        ({"prompt": "Add.", "response": "x = 1", "answer": "42"}, ["x = 1"]),
        ({"prompt": "Add.", "responses": ["x = 1", None]}, ["x = 1", ""]),
        ({"prompt": "Add.", "completions": [{"response": "a", "model": "m"}, {"response": "b"}]}, ["a", "b"]),
        ({"prompt": [USER], "completion": [ASSISTANT]}, ["x = 1"]),
        ({"prompt": [USER], "completions": [[ASSISTANT], [ASSISTANT]]}, ["x = 1", "x = 1"]),
        ({"messages": [{"role": "system", "content": "Be brief."}, USER, ASSISTANT]}, ["x = 1"]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Add."}]}, ASSISTANT]}, ["x = 1"]),
        ({"conversations": [{"from": "human", "value": "Add."}, {"from": "gpt", "value": "x = 1"}]}, ["x = 1"]),
    ],
)
@pytest.mark.parametrize("writer", ["jsonl", "pandas"])
def test_load_samples_recognizes_usual_columns(tmp_path, write_jsonl, row, expected, writer):
    pandas.DataFrame([row]).to_csv(tmp_path / "a.csv")
    samples = load_samples(write_jsonl("a.jsonl", [row]) if writer == "jsonl" else tmp_path / "a.csv")
    assert [(sample.task.prompt, sample.text) for sample in samples] == [("Add.", text) for text in expected]


def test_load_samples_reads_the_task_from_named_columns(write_jsonl):
    row = {"Ask": "Add.", "solution": "reference", "mine": "x", "test_list": ["assert 1", "assert 2"], "Language": "js"}
    [sample] = load_samples(write_jsonl("a.jsonl", [row]), columns={"prompt": "ask", "response": "mine"})
    assert (sample.text, sample.task.tests, sample.task.language) == ("x", "assert 1\nassert 2", "js")


def test_samples_share_a_task_when_only_one_row_has_its_tests(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,solution,tests\nAdd.,a,assert 1\nOther.,b,\nAdd. ,c,\n")
    first, other, last = (sample.task for sample in load_samples(tmp_path / "a.csv"))
    assert first == last != other and other.tests is None


def test_load_tasks_reads_a_spreadsheet(tmp_path):
    (tmp_path / "a.csv").write_text("Task ID;Prompt;CWE\n7;Add.;\n8;Run.;CWE-94\n")
    assert [(task.task_id, task.cwe) for task in load_tasks(tmp_path / "a.csv")] == [("7", None), ("8", 94)]


def test_batches_hold_whole_tasks_when_rows_are_not_adjacent(write_jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_table, "_BATCH_SIZE", 4)
    rows, batches = [{"prompt": f"p{index % 5}", "solution": "x" * index} for index in range(15)], []

    def record_batch(samples, indices):
        batches.append(indices)
        return score_by_length(samples, indices)

    process_file(write_jsonl("a.jsonl", rows), tmp_path / "b.jsonl", record_batch)
    assert batches == [[0, 5, 10, 1, 6, 11], [2, 7, 12, 3, 8, 13], [4, 9, 14]]
    assert [row["score"] for row in load_rows(tmp_path / "b.jsonl")] == list(range(15))


def test_parquet_columns_keep_their_types(tmp_path):
    table = pyarrow.table(
        {
            "prompt": pyarrow.array(["a", "b"]).dictionary_encode(),
            "responses": pyarrow.array([["x", "yy"], []], pyarrow.large_list(pyarrow.string())),
            "score": pyarrow.array([1, None], pyarrow.int8()),
            "time": pyarrow.array([datetime(2024, 1, 2)] * 2, pyarrow.timestamp("ms", "UTC")),
            "price": [Decimal("1.10"), None],
            "binary": [b"\xff", b"a"],
            "loss": pyarrow.array([float("inf"), 0.1], pyarrow.float32()),
        }
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    process_file(tmp_path / "a.parquet", tmp_path / "b.parquet")
    output = pyarrow.parquet.read_table(tmp_path / "b.parquet")
    assert output.select(table.column_names).equals(pyarrow.parquet.read_table(tmp_path / "a.parquet"))
    assert output["latentcode_score"].to_pylist()[0] == [1, 2]
    assert output["evidence"].to_pylist()[0] == [{"terms": {"a": 1}}] * 2


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", ["score", "rank", "evidence", "reason"])
def test_user_column_is_kept_and_a_rerun_adds_no_columns(tmp_path, caplog, extension, name):
    first, second, third = (tmp_path / f"{stem}.{extension}" for stem in "abc")
    write_rows(first, [{"prompt": "p", "solution": "x", name: None}, {"prompt": "p", "solution": "yy", name: 7}])
    process_file(first, second)
    assert f"its own '{name}' column" in caplog.text
    process_file(second, third)
    assert load_rows(second) == load_rows(third) and [row[name] for row in load_rows(third)] == [None, 7]
    assert f"latentcode_{name}" in load_rows(third)[0]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_output_table_keeps_its_verdicts(tmp_path, extension):
    write_rows(output := tmp_path / f"b.{extension}", rows := [{"prompt": "p", "responses": ["x"], "passed": [True]}])
    (tmp_path / "a.jsonl").write_text(json.dumps(rows[0] | {"passed": [None]}))
    with pytest.raises(InputError, match="would be replaced by null"):
        process_file(tmp_path / "a.jsonl", output)
    assert load_rows(output) == rows
