"""The Python implementation of `Language`."""

import re

from latentcode.data.tasks import Task
from latentcode.languages.python import extraction, normalization, syntax
from latentcode.languages.python.normalization import returns_constant
from latentcode.languages.python.syntax import find_bound_names, find_free_names, parse_source

_REQUESTS_RESULT = re.compile(r"\breturn|\bassert |>>>", re.IGNORECASE)


class PythonLanguage:
    """Analyzes Python source with the parser of the running interpreter."""

    name = fence_tag = "python"
    title, has_grammar = "Python", True
    extract_code = staticmethod(extraction.extract_code)
    extract_sample_code = staticmethod(extraction.extract_sample_code)
    get_starter_code = staticmethod(extraction.get_starter_code)
    get_entry_point = staticmethod(extraction.get_entry_point)
    get_reference_solution = staticmethod(extraction.get_reference_solution)
    check_syntax = staticmethod(syntax.check_syntax)
    normalize_code = staticmethod(normalization.normalize_code)
    map_source_lines = staticmethod(normalization.map_source_lines)

    def compute_features(self, code: str, task: Task) -> dict[str, bool]:
        """Return the static checks of `code` as a solution to `task`, or {} if it does not parse."""
        if (tree := parse_source(code)) is None:
            return {}
        entry_point = self.get_entry_point(task)
        # A star import, or a harness that imports modules for the program, can define any name.
        are_names_known = "import *" not in code and not task.benchmark.has_implicit_imports
        starter_tree = parse_source(f"{task.starter} pass") if task.benchmark.is_calibrated else None
        supplied = find_bound_names(starter_tree) if starter_tree else ()
        return {
            "undefined_name": are_names_known and bool(find_free_names(tree) - {*supplied, "__file__"}),
            "no_entry_point": entry_point is not None and entry_point not in find_bound_names(tree),
            "no_result": bool(_REQUESTS_RESULT.search(task.prompt)) and returns_constant(code, entry_point),
        }
