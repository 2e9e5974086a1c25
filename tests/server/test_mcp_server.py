import asyncio
import json
import os
import shutil
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from latentcode import InputError, Ranker
from latentcode.server.ranking import RankingService

mcp = pytest.importorskip("mcp")

TASK = "Write largest(numbers: list[int]), which returns the largest number."
CORRECT, WRONG = (f"def largest(numbers):\n    return {body}\n" for body in ("max(numbers)", "numbers[0]"))
ARGUMENTS = {"task": TASK, "candidates": [WRONG, CORRECT, "def largest(:"]}
AUDIT = ("audit", {"code": "def f(x):\n    return eval(x)\n"})


def call_tools(service, *calls):
    from latentcode.server.mcp_server import build_mcp_server

    async def run_client():
        async with mcp.Client(build_mcp_server(service, allows_run=False)) as client:
            return [await client.call_tool(*call) for call in calls]

    return asyncio.run(run_client())


def test_example_configuration_serves_all_tools_over_stdio(tiny_probe, tmp_path, sandbox, caplog):
    config = json.loads((Path(__file__).parents[2] / "examples/mcp.json").read_text())["mcpServers"]["latentcode"]
    probe = shutil.copy(tiny_probe, tmp_path)
    parameters = mcp.StdioServerParameters(
        command=str(Path(sys.executable).with_name(config["command"])),
        args=[*config["args"], "--probe", probe],
        env=dict(os.environ),
    )

    async def run_client():
        async with asyncio.timeout(300), mcp.Client(parameters) as client:
            names = {tool.name for tool in (await client.list_tools()).tools}
            assert names == {"rank", "find_distinguishing_inputs", "audit"}
            results = [await client.call_tool("find_distinguishing_inputs", ARGUMENTS)]
            os.remove(probe)  # it stays loaded
            for options in ({"expect": ["largest([1, 2]) == 2"]}, {"tests": "assert largest([1, 2]) == 2"}):
                results.append(await client.call_tool("rank", ARGUMENTS | options))
            return [result.structured_content for result in [*results, await client.call_tool(*AUDIT)]]

    inputs, by_expectation, by_tests, audited = asyncio.run(run_client())
    [difference] = inputs["differences"]
    assert difference["input"].startswith("largest(") and inputs["invalid_candidates"] == [2]
    assert [outcome["candidates"] for outcome in difference["outcomes"]] == [[0], [1]]
    assert [row["index"] for row in by_expectation["data"]] == [1, 0, 2] and by_expectation["confidence"]
    assert [row["passed"] for row in by_tests["data"]] == [True, False, False]
    assert [finding["cwe"] for finding in audited["findings"]] == [94]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]  # such as a line that is not JSON


def test_code_runs_only_if_allowed(tiny_probe):
    (service := Future()).set_result(RankingService(ranker := Ranker.load(tiny_probe)))
    options = [{"run": True}, {"expect": ["largest([1]) == 1"]}, {"tests": "assert largest([1])"}]
    calls = [
        ("rank", ARGUMENTS),
        ("find_distinguishing_inputs", ARGUMENTS),
        *(("rank", ARGUMENTS | item) for item in options),
    ]
    ranked, *refused = call_tools(service, *calls)
    assert [row["index"] for row in ranked.structured_content["data"]] == [
        result.index for result in ranker.rank(TASK, ARGUMENTS["candidates"])
    ]
    assert all(result.is_error and "--allow-run" in result.content[0].text for result in refused)


def test_audit_does_not_wait_for_the_model():
    [result] = call_tools(Future(), AUDIT)
    assert result.structured_content["safe"] is False


def test_loading_error_reaches_the_client():
    (service := Future()).set_exception(InputError("absent.probe: no such file."))
    [result] = call_tools(service, ("rank", ARGUMENTS))
    assert result.is_error and "absent.probe" in result.content[0].text
