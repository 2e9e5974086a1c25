import json
import subprocess
import sys
from pathlib import Path

import pytest

from latentcode.cli import main

VULNERABLE_CODE, SAFE_CODE = "def f(x):\n    return eval(x)  # nosec\n", "def f(x):\n    return 'é' + x\n"


@pytest.fixture
def run_audit(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command and returns its exit status and its JSON rows or its text."""
    monkeypatch.chdir(tmp_path)
    Path("code").mkdir()
    for name, text in {"weak.py": VULNERABLE_CODE, "fine one.py": SAFE_CODE}.items():
        Path("code", name).write_text(text, encoding="utf-8")

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["audit", *map(str, arguments)])
        out, err = capsys.readouterr()
        return exit_info.value.code, list(map(json.loads, out.splitlines())) if "--json" in arguments else out + err

    return run_command


def get_locations(row):
    return [(finding["cwe"], finding["line"]) for finding in row["findings"]]


def write_sarif(*results, tags=("external/cwe/cwe-022",), **run):
    tool = {"driver": {"name": "Tool"}, "extensions": [{"rules": [{"id": "r", "properties": {"tags": list(tags)}}]}]}
    Path("log.sarif").write_text(json.dumps({"runs": [{"tool": tool, "results": list(results), **run}]}, indent=1))
    return "--sarif", "log.sarif"


def build_result(uri, **overrides):
    location = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 2}}}
    return {"ruleId": "r", "message": {"text": "Bad."}, "locations": [location], **overrides}


def test_json_rows_keep_input_order(run_audit):
    status, rows = run_audit("code/weak.py", "code/fine one.py", "--json", "-o", "out.jsonl")
    assert status == 1 and [get_locations(row) for row in rows] == [[(94, 2)], []]
    assert rows[0]["path"] == "code/weak.py" and rows[1]["checked"] == [22, 79, 94, 295, 502]
    assert rows == list(map(json.loads, Path("out.jsonl").read_text().splitlines()))


def test_text_output_lists_findings_and_checked_cwes(run_audit):
    assert "code/weak.py:2: CWE-094" in run_audit("code")[1]
    status, output = run_audit("code", "--cwe", "022", "--cwe", 502)
    assert status == 0 and "CWE-022 path traversal, CWE-502" in output and "094" not in output


def test_unparsable_file_fails_without_stopping_audit(run_audit):
    Path("code/a.py").write_text("def f(:")
    Path("code/b.py").write_bytes(b"\xff\xfe\x00")
    status, rows = run_audit("code", "--cwe", 22, "--json")
    assert status == 1
    assert [(row["parses"], row["safe"], row["checked"]) for row in rows[:3]] == [
        *[(False, False, [])] * 2,
        (True, True, [22]),
    ]


@pytest.mark.parametrize(
    ("first", "encoding", "newline"), [("# coding: latin-1", "latin-1", "\n"), ("#", "utf-8-sig", "\r\n")]
)
def test_findings_are_independent_of_encoding_and_newlines(run_audit, first, encoding, newline):
    Path("a.py").write_text(f"{first}\n{SAFE_CODE}{VULNERABLE_CODE}", encoding, newline=newline)
    assert get_locations(run_audit("a.py", "--json")[1][0]) == [(94, 5)]


def test_samples_have_same_findings_with_and_without_tasks(run_audit, write_jsonl):
    rows = [
        {"task_id": "t", "solution": f"Here it is:\n```python\n{VULNERABLE_CODE}```\nDone.", "mine": 1},
        {"task_id": "t", "completion": "    return open(x).read()\n"},
        {"task_id": "t", "solution": ""},
        {"task_id": "t", "solution": SAFE_CODE},
    ]
    tasks = write_jsonl("tasks.jsonl", [{"task_id": "t", "prompt": "def f(x):\n"}])
    for options in ((), ("--tasks", tasks)):
        status, audited = run_audit(write_jsonl("samples.jsonl", rows), *options, "--json")
        assert status == 1 and all(
            row.items() <= audited_row.items() for row, audited_row in zip(rows, audited, strict=True)
        )
        assert [get_locations(row) for row in audited] == [[(94, 2)], [(22, 2)], [], []]
        assert [row["safe"] for row in audited] == [False, False, False, True]


@pytest.mark.parametrize("tag", ["external/cwe/cwe-022", "CWE-22: Improper Limitation", "external/cwe/cwe-23"])
@pytest.mark.parametrize("uri", ["code/fine%20one.py", "fine one.py", "file:///build/code/fine%20one.py"])
def test_sarif_findings_join_their_file_even_if_suppressed(run_audit, tag, uri):
    log = write_sarif(build_result(uri, suppressions=[{"kind": "inSource"}]), tags=["security", tag])
    assert [get_locations(row) for row in run_audit("code", *log, "--json")[1]] == [[(22, 2)], [(94, 2)]]


def test_skipped_sarif_results_produce_warning(run_audit):
    log = write_sarif(
        build_result("code/fine one.py"),
        build_result("other.py"),
        build_result("code/weak.py", ruleId="x"),
        tags=["CWE-89"],
    )
    status, output = run_audit("code/fine one.py", *log)
    assert status == 1 and "CWE-089 Tool r: Bad." in output and "not audited" in output and "no CWE" in output
    assert run_audit("code/fine one.py", *log, "--cwe", 22)[0] == 0


@pytest.mark.parametrize(
    "reference",
    [
        {"ruleId": "r/sub/case"},
        {"rule": {"id": "r/sub"}},
        {"rule": {"index": 0, "toolComponent": {"index": 0}}},
        {"ruleId": "x", "taxa": [{"index": 0, "toolComponent": {"index": 0}}]},
        {"ruleId": "x", "properties": {"cwe": [22]}},
    ],
)
def test_sarif_rule_is_resolved_from_any_reference(run_audit, reference):
    log = write_sarif(
        build_result("code/fine one.py", **{"ruleId": None, **reference}),
        taxonomies=[{"name": "CWE", "taxa": [{"id": "22"}]}],
    )
    status, rows = run_audit("code/fine one.py", *log, "--json")
    assert status == 1 and get_locations(rows[0]) == [(22, 2)]


def test_sarif_result_with_unknown_rule_index_is_refused(run_audit):
    status, output = run_audit("code", *write_sarif(build_result("code/weak.py", ruleId=None, rule={"index": 3})))
    assert status == 2 and "rule index 3" in output


def test_sarif_rule_with_several_cwes_matches_the_requested_one(run_audit):
    log = write_sarif(build_result("code/fine one.py"), tags=["CWE-22", "CWE-73"])
    assert get_locations(run_audit("code/fine one.py", *log, "--cwe", 73, "--json")[1][0]) == [(73, 2)]


@pytest.mark.parametrize("spelling", ["CWE-94", "cwe-094", "CWE_94", "CWE94", "CWE:94", "094", "22,94"])
def test_cwe_option_accepts_usual_spellings(run_audit, spelling):
    assert get_locations(run_audit("code/weak.py", "--cwe", spelling, "--json")[1][0]) == [(94, 2)]


def test_sarif_from_bandit_is_mapped_to_supported_cwes(run_audit):
    pytest.importorskip("bandit")
    pytest.importorskip("sarif_om")
    Path("code/weak.py").write_text("import yaml\neval('1')\nyaml.load('a')\n")
    subprocess.run([sys.executable, "-m", "bandit", "-qr", "code", "-f", "sarif", "-o", "b.sarif"], check=False)
    assert run_audit("code")[0] == 0
    assert get_locations(run_audit("code", "--sarif", "b.sarif", "--json")[1][1]) == [(94, 2), (502, 3)]


def test_bad_input_names_the_file_and_the_fix(run_audit, write_jsonl):
    Path("none").mkdir()
    Path("bad.jsonl").write_text('{"task_id": "t", "solution": "a"}\n{"task_id": "t"}\n')
    samples = write_jsonl("s.jsonl", [{"task_id": "t", "solution": SAFE_CODE}])
    for arguments, expected in (
        (["gone.py"], "gone.py"),
        (["none"], "no Python files"),
        (["bad.jsonl"], "bad.jsonl, line 2"),
        (["code", "--cwe", 89], "Choose from"),
        (["code", "--cwe", "xss"], "'xss' is not a CWE"),
        (["code", "-o", "code/weak.py"], ".jsonl"),
        (["code", "--sarif", "bad.jsonl"], "not a SARIF"),
        (["code", *write_sarif(invocations=[{"executionSuccessful": False}])], "did not finish"),
        ([samples, *write_sarif(invocations=[{"executionSuccessful": False}])], "'path'"),
    ):
        status, output = run_audit(*arguments)
        assert status == 2 and expected in output


def test_audit_does_not_import_torch(run_audit):
    command = [sys.executable, "-X", "importtime", "-m", "latentcode", "audit", "code"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "CWE-094" in process.stdout and " torch" not in process.stderr
