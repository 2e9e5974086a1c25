"""Ranking, distinguishing inputs and audits as tools of the Model Context Protocol."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import wraps
from importlib.metadata import version
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from latentcode.errors import InputError, LatentcodeError
from latentcode.security import checker
from latentcode.security.findings import CWES
from latentcode.server.schemas import MAX_CANDIDATES, RankRequest

if TYPE_CHECKING:  # these import torch, which must not delay the handshake
    from latentcode.scorers.execution import Execution
    from latentcode.server.ranking import RankingService

_MAX_INPUTS = 10
_TaskText = Annotated[str, Field(pattern=r"\S", description="What the program must do, with any examples.")]
_Candidates = Annotated[
    list[str], Field(min_length=1, max_length=MAX_CANDIDATES, description="The source code of each alternative.")
]
_EntryPoint = Annotated[str | None, Field(description="The name of the requested function or class.")]


def build_mcp_server(service: Future[RankingService], allows_run: bool) -> MCPServer:
    """Return the server for `service`, which may still be loading. `allows_run` says whether it has a sandbox."""
    permission = "may run code in a sandbox" if allows_run else "runs no code: it was started without --allow-run"
    instructions = f"Choose among alternative programs, and check Python for weaknesses. This server {permission}."
    server = MCPServer("latentcode", instructions=instructions, version=version("latentcode"), log_level="WARNING")

    async def get_service() -> RankingService:
        return await asyncio.shield(asyncio.wrap_future(service))  # a cancelled call must not cancel the loading

    def add_tool[**P, R](function: Callable[P, Awaitable[R]]) -> None:
        @wraps(function)
        async def call_tool(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return await function(*args, **kwargs)
            except LatentcodeError as error:
                raise ToolError(str(error)) from None

        server.add_tool(call_tool, annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))

    @add_tool
    async def rank(
        task: _TaskText,
        candidates: _Candidates,
        entry_point: _EntryPoint = None,
        language: Annotated[str | None, Field(description="By default it is inferred.")] = None,
        run: Annotated[bool, Field(description="Compare the candidates' behavior. Much more accurate.")] = False,
        expect: Annotated[list[str] | None, Field(description="Statements that hold, such as 'f([]) == 0'.")] = None,
        tests: Annotated[str | None, Field(description="Asserts, or a pytest or unittest file.")] = None,
    ) -> dict[str, Any]:
        """Order alternative programs for one task, best first, each with its probability of being correct.

        `index` counts the candidates from 0. Trust the first only if `confidence` is "clear".
        `run`, `expect` and `tests` run the candidates in a sandbox, if the server allows that.
        """
        request = RankRequest(task=task, candidates=candidates, entry_point=entry_point, language=language)
        ranking = await get_service()
        results = await ranking.rank_samples(
            request.build_samples(tests), run=ranking.build_run_options(run, expect or ())
        )
        return ranking.build_response(results)

    @add_tool
    async def find_distinguishing_inputs(
        task: _TaskText, candidates: _Candidates, entry_point: _EntryPoint = None
    ) -> dict[str, Any]:
        """Run alternative programs in a sandbox, and return small inputs on which they behave differently.

        Decide from the task which outcome is right, then pass that to `rank` as `expect`. No difference on
        `input_count` inputs does not prove that the programs are equivalent. The server must allow running code.
        """
        ranking, request = await get_service(), RankRequest(task=task, candidates=candidates, entry_point=entry_point)
        return _describe_differences(await ranking.execute_samples(request.build_samples()))

    @add_tool
    async def audit(
        code: Annotated[str, Field(description="The source of one Python file.")],
        cwes: Annotated[list[int] | None, Field(description=f"A subset of {list(CWES)}.")] = None,
    ) -> dict[str, Any]:
        """Find path traversal, cross-site scripting, code injection, disabled certificate validation and unsafe
        deserialization in Python code, without running it. No findings is not proof of safety."""
        result = await asyncio.to_thread(checker.audit, code, cwes or CWES)
        return result.to_row() | ({"reason": result.reason} if result.reason else {})

    return server


def _describe_differences(executions: list[Execution | None]) -> dict[str, Any]:
    """Return the smallest input for each pair of programs that differ, with the candidates grouped by outcome."""
    programs = {index: execution.program for index, execution in enumerate(executions) if execution}
    if len(programs) < 2:
        raise InputError(f"At least two candidates must hold a valid program, got {len(programs)}.")
    report = next(filter(None, executions)).report
    pairs = combinations(sorted(set(programs.values())), 2)
    differences = {item.source: item for pair in pairs if (item := report.find_difference(*pair))}
    inputs = []
    for source, difference in list(differences.items())[:_MAX_INPUTS]:
        outcomes: dict[int, dict[str, Any]] = {}
        for index, program in programs.items():
            if (label := difference.labels.get(program)) is not None:
                outcome = {"outcome": difference.describe_outcome(program), "candidates": []}
                outcomes.setdefault(label, outcome)["candidates"].append(index)
        inputs.append({"input": source, "outcomes": list(outcomes.values())})
    invalid_indices = [index for index in range(len(executions)) if index not in programs]
    return {"differences": inputs, "input_count": report.valid_input_count, "invalid_candidates": invalid_indices}
