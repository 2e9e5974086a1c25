"""Field types and the base class that the schemas of task files share."""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints

from latentcode.data.tasks import Task


def parse_cwe(value: Any) -> int:
    """Return the number in a CWE spelled as 22, "022" or "CWE-22". Raises `ValueError` for any other `value`."""
    if not (match := re.fullmatch(r"(?:cwe[-_ ]?)?0*([1-9]\d{0,5})(?:\.0)?", str(value).strip(), re.IGNORECASE)):
        raise ValueError('write a CWE as 22, "022" or "CWE-22"')
    return int(match[1])


def normalize_task_id(value: Any) -> Any:
    """Return 7 for the id 7.0, which pandas and spreadsheets write for 7. Other values are unchanged."""
    if isinstance(value, float) and not (math.isfinite(value) and abs(value) < 2**53):
        raise ValueError(f"{value} is not an exact id; write the id as a string")
    return int(value) if isinstance(value, float) and value.is_integer() else value


NonBlankText = Annotated[str, StringConstraints(pattern=r"\S")]
TaskId = Annotated[str, StringConstraints(min_length=1), BeforeValidator(normalize_task_id)]
Cwe = Annotated[int, BeforeValidator(parse_cwe)]


class TaskSchema(BaseModel):
    """One row of a task file, in the format of one benchmark."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    def to_task(self, instruct: bool) -> Task:
        """Return the row's task. `instruct` selects BigCodeBench's instruct prompt."""
        raise NotImplementedError

    def is_supported(self) -> bool:
        """Return False for a row that is skipped, such as one in another language."""
        return True

    def allows_duplicates(self) -> bool:
        """Return whether other rows may define the same task."""
        return False
