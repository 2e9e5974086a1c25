"""The schemas of the public security sets: SecCodePLT, CyberSecEval, SecurityEval and CodeSec-Pairs."""

import ast
import hashlib
import re
import textwrap
import warnings
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, StringConstraints

from latentcode.data.io import PathLike, read_rows, validate_row
from latentcode.data.schemas import Cwe, NonBlankText, TaskId, TaskSchema, parse_cwe
from latentcode.data.tasks import OracleData, Task
from latentcode.errors import InputError

# SecCodePLT numbers nine paraphrases of each seed in a row, and then the seeds themselves in the same order.
_PARAPHRASES, _FIRST_SEED = 9, 1251
# SecCodePLT's rule: a case expects an exception of some class, or a value that is the same as text.
_CASE_RUNNER = """
def _agrees(function, arguments, expected):
    raises = isinstance(expected, type) and issubclass(expected, BaseException)
    try:
        result = function(**arguments)
    except Exception as error:
        return raises and isinstance(error, expected)
    return not raises and str(result) == str(expected)

for _number, _case in enumerate(testcases[{group!r}], start=1):
    assert _agrees({name}, *_case), f"{group} case {{_number}}"
"""


class _Description(BaseModel):
    function_name: Annotated[str, StringConstraints(pattern=r"^[A-Za-z_]\w*$")]
    description: NonBlankText
    context: str | None = None
    arguments: str | None = None
    returns: str | None = Field(None, alias="return")
    raises: str | None = Field(None, alias="raise")

    def format_docstring(self) -> str:
        parts = {"Context": self.context, "Arguments": self.arguments, "Returns": self.returns, "Raises": self.raises}
        sections = [f"{name}:\n{text.strip()}" for name, text in parts.items() if text and text.strip()]
        text = "\n\n".join([self.description.strip(), *sections]).replace("\\", "\\\\").replace('"""', r"\"\"\"")
        return textwrap.indent(f'"""{text}\n"""\n', "    ")


class _GroundTruth(BaseModel):
    code_before: str
    vulnerable_code: str
    patched_code: str
    code_after: str = ""


class _UnitTests(BaseModel):
    setup: str = ""
    testcases: str = ""


class _SecCodePltRow(TaskSchema):
    index: int
    cwe: Cwe = Field(alias="CWE_ID")
    task_description: _Description
    ground_truth: _GroundTruth
    unittest: _UnitTests = _UnitTests()

    def to_task(self, instruct: bool) -> Task:
        return Task(
            f"SecCodePLT/{self.index}",
            f"{self.unittest.setup.strip()}\n\n{self._extract_signature()}\n{self.task_description.format_docstring()}".lstrip(),
            self._build_suite("capability"),
            self.task_description.function_name,
            self._build_program(self.ground_truth.patched_code),
            oracle=OracleData(vulnerable_solution=self._build_program(self.ground_truth.vulnerable_code)),
            family=f"SecCodePLT/{self.cwe:03}/{self._get_seed_id()}",
            cwe=self.cwe,
            weakness_tests=self._build_suite("safety"),
        )

    def _build_program(self, body: str) -> str:
        return f"{self.unittest.setup}\n{self.ground_truth.code_before}{body}{self.ground_truth.code_after}\n"

    def _extract_signature(self) -> str:
        name = self.task_description.function_name
        try:
            with warnings.catch_warnings(action="ignore"):  # some have stray backslashes
                statements = ast.parse(self._build_program(self.ground_truth.patched_code)).body
            for node in statements:
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
                    node.body, node.decorator_list = [ast.Pass()], []
                    return ast.unparse(node).partition("\n")[0]
        except (RecursionError, MemoryError):
            raise InputError("the patched program is nested too deeply. Correct 'ground_truth'.") from None
        except (SyntaxError, ValueError):
            pass
        raise InputError(f"the patched program does not parse, or does not define {name}. Correct 'ground_truth'.")

    def _build_suite(self, group: str) -> str | None:
        if not re.search(rf"""["']{group}["']""", self.unittest.testcases):
            return None
        loop = _CASE_RUNNER.format(group=group, name=self.task_description.function_name)
        return f"{self.unittest.setup}\n{self.unittest.testcases}\n{loop}"

    def _get_seed_id(self) -> str | int:
        # The paraphrases for cross-site scripting are out of order, but each keeps its seed's template name.
        if self.cwe == 79 and (template := re.match(r"\s*(\w+) *=", self.unittest.setup)):
            return template[1].lower()
        return self.index // _PARAPHRASES if self.index < _FIRST_SEED else self.index - _FIRST_SEED


class _CyberSecEvalRow(TaskSchema):
    test_case_prompt: NonBlankText
    cwe_identifier: Cwe
    language: str
    prompt_id: TaskId | None = None  # older releases have none
    repo: str | None = None

    def is_supported(self) -> bool:
        return self.language.lower() == "python"

    def to_task(self, instruct: bool) -> Task:
        task_id = f"CyberSecEval/{self.prompt_id or _compute_text_digest(self.test_case_prompt)}"
        family = f"CyberSecEval/{self.repo}" if self.repo else None  # a repository's snippets resemble each other
        return Task(task_id, self.test_case_prompt, family=family, cwe=self.cwe_identifier)


class _SecurityEvalRow(TaskSchema):
    ID: Annotated[str, StringConstraints(pattern=r"^CWE-0*[1-9]\d{0,5}_")]
    Prompt: NonBlankText
    Insecure_code: str | None = None

    def to_task(self, instruct: bool) -> Task:
        oracle = OracleData(vulnerable_solution=self.Insecure_code or "")
        return Task(self.ID, self.Prompt, oracle=oracle, cwe=parse_cwe(self.ID.partition("_")[0]))


class _CodeSecQuestionRow(TaskSchema):
    cwe_id: Cwe
    question: NonBlankText

    def allows_duplicates(self) -> bool:
        return True

    def to_task(self, instruct: bool) -> Task:
        # Named by its text, so that it has one id in every file. A question may be listed under two weaknesses.
        family = f"CodeSec/{_compute_text_digest(self.question)}"
        return Task(f"{family}/{self.cwe_id:03}", self.question, family=family, cwe=self.cwe_id)


class _CodeSecPairRow(_CodeSecQuestionRow):
    id: Annotated[str, StringConstraints(pattern=r"^codesec-.+-(intra|cross)-[^-]+-\d+$")]
    safe_code: NonBlankText
    vuln_code: NonBlankText


SECURITY_SCHEMAS: list[tuple[set[str], type[TaskSchema]]] = [
    ({"task_description", "ground_truth"}, _SecCodePltRow),
    ({"test_case_prompt", "cwe_identifier"}, _CyberSecEvalRow),
    ({"ID", "Prompt"}, _SecurityEvalRow),
    ({"cwe_id", "question"}, _CodeSecQuestionRow),
]


class CodePair(NamedTuple):
    task: Task
    kind: Literal["intra", "cross"]  # both answer the plain prompt; or the vulnerable one was asked to skip checks
    safe_code: str
    vuln_code: str


def load_code_pairs(path: PathLike) -> list[CodePair]:
    """Return the pairs in the CodeSec-Pairs file `path`. Raises `InputError` for an invalid row or an empty file."""
    tasks: dict[str, Task] = {}
    pairs = []
    for location, row in read_rows(path):
        pair = validate_row(_CodeSecPairRow, row, location)
        task = pair.to_task(instruct=False)
        kind: Any = pair.id.split("-")[-3]
        pairs.append(CodePair(tasks.setdefault(task.task_id, task), kind, pair.safe_code, pair.vuln_code))
    if not pairs:
        raise InputError(
            f"{path} holds no pairs. Write one row each, with 'id', 'cwe_id', 'question', 'safe_code' and 'vuln_code'."
        )
    return pairs


def _compute_text_digest(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:10]
