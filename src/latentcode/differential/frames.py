"""Decide which columns a data frame argument has, from the task's text and the programs' string constants."""

import re
from collections.abc import Collection, Sequence

from latentcode.differential.hints import Description, apply_name_hints, apply_noun_phrase
from latentcode.differential.shapes import FIELD, KEY, Shape


def select_columns(
    name: str,
    frame: Shape,
    other_parameters: Sequence[tuple[str, Shape]],
    code_words: Collection[str],
    text: Description,
) -> None:
    """Reduce the fields of `frame`, the parameter `name`, to its input columns.

    Args:
        name: The parameter's name.
        frame: Its shape. The programs' subscripts have added both input and output columns to it.
        other_parameters: The names and shapes of the function's other parameters, which may name columns.
        code_words: The string constants and attribute names of the programs.
        text: The task.
    """
    fields = frame.get_children(FIELD)
    listing = re.search(rf"\b{name}`? (?:has|with|contains) ([^.;\n]+)", text.head)
    listing = listing or re.search(
        r"(?<!Return a DataFrame )\b(?:with|for|has) (?:the )?columns:? ([^.;\n]+)", text.head
    )
    listed = [word for word in re.findall(r"\w+", listing[1] if listing else "") if word in code_words]
    before_result = re.split(r"\bReturn", text.head)[0] if listed else text.head
    read = [
        key
        for key, shape in fields.items()
        if not shape.votes["output"] and re.search(rf"\b{re.escape(key)}\b", before_result)
    ]
    columns = list(dict.fromkeys(listed + read))
    for parameter, shape in other_parameters:
        if KEY in frame.children and shape in frame.children[KEY].peers and not shape.votes["list"] > 2:
            shape.fixed_value = (
                shape.constants[0] if shape.constants and isinstance(shape.constants[0], str) else parameter
            )
            columns.append(shape.fixed_value)
            is_label = re.search(r"group|key|by|id|categ", parameter)
            frame.get_child((FIELD, shape.fixed_value)).vote(**{"str" if is_label else "float": 3})
    frame.children = {(FIELD, column): frame.get_child((FIELD, column)) for column in columns or ["a", "b"]}
    for column, shape in frame.get_children(FIELD).items():
        shape.votes["cell"] = 1
        apply_name_hints(shape)
        note = re.search(
            rf"(?:(\w+) column )?['\"`]?\b{re.escape(column)}\b['\"`]?(?: \(([^)]*)\)| (?:is|are|may) ([^.;]*))?",
            listing[0] if listing else "",
        )
        for phrase in filter(None, note.groups() if note else ()):
            apply_noun_phrase(shape, phrase)
        if re.search(
            rf"\b{re.escape(column)}\b[^.;,]{{0,45}}\b(NaN|missing|null)|(NaN|missing)s? (in )?{re.escape(column)}",
            text.head,
        ):
            shape.alternatives.append("none")
