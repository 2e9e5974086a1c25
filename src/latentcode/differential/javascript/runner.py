"""Observe JavaScript and TypeScript functions and classes on Node.js."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from latentcode.differential.javascript.translation import translate_input
from latentcode.differential.observation import ProgramRunner, RunSettings, Trial
from latentcode.differential.steps import Input, Step
from latentcode.grading.node import NodeRunner
from latentcode.grading.verdict import CannotJudgeError
from latentcode.languages.treesitter.node_source import NODE_LANGUAGES, prepare_source
from latentcode.sandbox.pool import Limits, Sandbox

_LIMITS = Limits(cpu_seconds=5, idle_seconds=2, memory_bytes=2 * 2**30, file_bytes=8 * 2**20)
_BLOCK_LIMITS = {"maxBlocks": 50_000, "maxExampleBlocks": 50_000_000}
_READS_INPUT = re.compile(r"\bstdin\b|readFileSync\(\s*0\b")


def are_callable(programs: Sequence[str], language: str) -> bool:
    """Return whether Node.js runs `language`, and most of `programs` do not read standard input."""
    script_count = sum(bool(_READS_INPUT.search(program)) for program in programs)
    return language in NODE_LANGUAGES and 2 * script_count <= len(programs)


class NodeProgramRunner(ProgramRunner):
    """Runs `programs`, whose outlines are `modules`. Raises `CannotJudgeError` if Node.js is missing."""

    def __init__(
        self,
        sandbox: Sandbox,
        programs: Sequence[str],
        own_names: Sequence[str],
        settings: RunSettings,
        language: str,
        modules: Sequence[ast.Module],
    ) -> None:
        super().__init__(sandbox, programs, own_names, settings)
        self.preloaded = ()
        self._node, self._settings = NodeRunner(sandbox, language), settings
        self._sources = [prepare_source(program, language, is_instrumented=True) for program in programs]
        self._class_names = {node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef)}

    def translate_input(self, steps: Input) -> Input:
        """Return `steps` in JavaScript, or no steps if one of them has no equivalent."""
        return translate_input(steps, self._class_names)

    def _encode_input(self, trial: Trial) -> list[Any]:
        return list(map(_encode_step, self.translate_input(trial.steps)))

    def _run_program(self, index: int, inputs: list[Any], seed: int, includes_repr: bool) -> bytes:
        request: dict[str, Any] = {"inputs": inputs, "seed": seed, "ownName": self._own_names[index], **_BLOCK_LIMITS}
        request |= {"entryPoint": self._settings.entry_point, "attributes": self._settings.attributes}
        _, reports = self._node.run_harness("observer.mjs", self._sources[index], request, _LIMITS)
        if reports and "unsupported" in reports[0]:
            raise CannotJudgeError(f"Node.js cannot run a program ({reports[0]['unsupported']})")
        return "\n".join(map(json.dumps, reports)).encode()


def _encode_step(step: Step) -> dict[str, Any]:
    expected = {"source": step.expected, "text": step.expected} if step.expected is not None else None
    return {
        "code": step.code,
        "arguments": step.arguments if step.kind == "call" else None,
        "target": step.target,
        "expected": {"errorName": str(step.expected)[1:]} if step.is_error_expected else expected,
    }
