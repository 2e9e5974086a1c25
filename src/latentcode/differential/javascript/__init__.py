"""The search on JavaScript and TypeScript. Programs and examples are read as Python, and inputs written back."""

from latentcode.differential.javascript.annotations import apply_annotations
from latentcode.differential.javascript.outline import outline_programs
from latentcode.differential.javascript.runner import NodeProgramRunner, are_callable
from latentcode.differential.javascript.translation import translate_examples

__all__ = ["NodeProgramRunner", "apply_annotations", "are_callable", "outline_programs", "translate_examples"]
