"""Distinguishing inputs as a pytest file, which expects what the pick does."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from latentcode.differential.observation import Observation
from latentcode.differential.report import Difference, ExecutionReport
from latentcode.differential.steps import Step
from latentcode.languages.python.assertions import is_literal
from latentcode.languages.python.syntax import check_syntax
from latentcode.sandbox.runtime import input_fixtures

_HEADER = '"""Inputs on which the candidates differ. Each test expects what the pick does, which may be wrong."""'
_IMPORTS = {
    "asyncio.": "import asyncio",
    "pd.": "import pandas as pd",
    "pytest.": "import pytest",
}
_ISOLATION = """
@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reset_fixtures()
"""


def format_pytest_file(report: ExecutionReport, pick: int) -> str:
    """Return a test for each input on which the program `pick` differs from another, or "" if there is none.

    Differences in calls of callbacks, in files and in aliasing have no plain assertion, and are left out.
    """
    found = (report.find_difference(pick, other) for other in range(len(report.programs)))
    differences = {difference.source: difference for difference in found if difference}
    if differences and report.agreement:  # without it, a stub could pass tests that all expect None
        differences[report.agreement.source] = report.agreement
    bodies = [
        body
        for difference in differences.values()
        if pick in difference.labels and (body := _format_test_body(difference, pick))
    ]
    tests = "\n\n\n".join(
        f"def test_input_{number}({'capsys' * ('capsys' in body)}):\n{textwrap.indent(body, '    ')}"
        for number, body in enumerate(bodies, start=1)
    )
    if not tests:
        return ""
    if set(input_fixtures.__all__) & set(re.findall(r"\w+", tests)):
        source = Path(input_fixtures.__file__).read_text(encoding="utf-8").partition('"""\n')[2]
        tests = f"{source.strip()}\n\n{_ISOLATION}\n\n{tests}"
    imports = [statement for prefix, statement in _IMPORTS.items() if prefix in tests]
    return "\n".join([_HEADER, "", *imports, f"from solution import {report.entry_point}", "", "", tests, ""])


def _format_test_body(difference: Difference, pick: int) -> str:
    observations = difference.observations[difference.labels[pick]]
    others = {difference.describe_outcome(program) for program in difference.labels} - {
        difference.describe_outcome(pick)
    }
    comments = [f"# Another candidate {ascii(outcome)[1:-1]}" for outcome in sorted(others)]
    *setup, last = zip(difference.steps, observations, strict=False)
    check = list(_format_check(*last, difference.channel))
    body = "\n".join([*comments, *(_format_statement(*pair) for pair in setup), *check])
    return body if check and last[0].kind != "script" and check_syntax(body) is None else ""


def _format_expression(step: Step, observation: Observation) -> str:
    expression = f"{step.code}({step.arguments})" if step.kind == "call" else step.code
    return f"{observation['consumer']}({expression})" if "consumer" in observation else expression


def _format_statement(step: Step, observation: Observation) -> str:
    statement = f"{step.target} = " * bool(step.target) + _format_expression(step, observation)
    if "error" not in observation:
        return statement
    check = f"assert {observation['error']!r} in [kind.__name__ for kind in raised.type.__mro__]"
    return f"with pytest.raises(BaseException) as raised:\n{textwrap.indent(statement, '    ')}\n{check}"


def _format_check(step: Step, observation: Observation, channel: str) -> Iterator[str]:
    expression, value = _format_expression(step, observation), observation.get("value")
    if "error" in observation:
        yield _format_statement(step, observation)
    elif value is None:
        return
    elif channel == "output":
        yield f"capsys.readouterr()\n{expression}\nassert capsys.readouterr().out == {observation.get('output', '')!r}"
    elif channel == "arguments" and step.kind == "call" and "=" not in step.arguments and "consumer" not in observation:
        mutable = "[argument for argument in {} if isinstance(argument, (list, dict, set))]"
        expected = observation.get("arguments") or mutable.format(f"[{step.arguments}]")
        yield f"arguments = [{step.arguments}]\n{step.code}(*arguments)"
        yield f"assert {mutable.format('arguments')} == {expected}"
    elif channel == "result" and value.startswith("pd."):
        function = "assert_frame_equal" if value.startswith("pd.DataFrame") else "assert_series_equal"
        options = "check_dtype=False, check_names=False, check_index_type=False"
        yield f"pd.testing.{function}({expression}, {value}, {options})"
    elif channel == "result" and re.fullmatch(r"-?\d+\.\d+(e-\d+)?", value):
        yield f"assert {expression} == pytest.approx({value})"
    elif channel == "result":
        shown = observation.get("repr", value)
        yield f"assert {expression} == {shown if is_literal(shown) else value}"
