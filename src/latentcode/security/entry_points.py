"""Entry points of the analysis: the module body, then each function with untrusted arguments."""

import ast
import re

from latentcode.security.calls import CallAnalyzer, FunctionNode, get_parameters, has_decorator
from latentcode.security.findings import Finding
from latentcode.security.hazards import PATH
from latentcode.security.html_contexts import get_html_advice
from latentcode.security.lattice import create_source
from latentcode.security.scopes import State
from latentcode.security.sinks import NON_HTML_TYPES, PATH_ADVICE
from latentcode.security.taint_values import EMPTY_VALUE, Taint, TaintValue, split_names

_ROUTE = re.compile(r"\.(route|get|post|put|patch|delete|expose|api_route|errorhandler)(\(\))?$")
_NUMERIC_TYPES = split_names("int float bool UUID")
# Past these limits, a callee is analyzed alone with untrusted parameters, so no finding is lost.
_MAX_STEPS_PER_FUNCTION, _MAX_STEPS_PER_FILE = 500, 10_000


class TaintAnalyzer(CallAnalyzer):
    """An abstract interpreter that tracks taint through one module. Use one instance per module."""

    def analyze_module(self, tree: ast.Module) -> set[Finding]:
        """Return the findings in the module `tree`, for all CWEs."""
        self.step_limit = _MAX_STEPS_PER_FUNCTION
        self.execute_block(tree.body)
        groups, self.analyzed_callees = [self.findings], set()
        results = self._analyze_functions()
        if self.has_shared_taint:
            results = self._analyze_functions()
        # A helper counts only with its callers' arguments. Mutually recursive functions are not helpers.
        calls = [(caller, callee) for caller, (_, callees) in results.items() for callee in callees & results.keys()]
        helpers = {callee for caller, callee in calls if caller not in results[callee][1]} - self.skipped_callees
        groups += [results[node][0] for node in results if node not in helpers or self._find_route(node)]
        reportable = {finding for group in groups for finding in group if self._is_reportable(finding, group[finding])}
        message = "This context verifies no certificate. Use ssl.create_default_context()."
        lines = () if self.configures_verification else self.bare_context_lines
        return reportable | {Finding(295, line, message) for line in lines}

    def _is_reportable(self, finding: Finding, taint: Taint) -> bool:
        return finding.cwe != 22 or any(origin not in self.base_origins for origin, _ in taint)

    def _analyze_functions(self) -> dict[ast.AST, tuple[dict[Finding, Taint], set[ast.AST]]]:
        results: dict[ast.AST, tuple[dict[Finding, Taint], set[ast.AST]]] = {}
        while pending := [function for function in self.defining_scopes if function not in results]:
            for function in sorted(pending, key=lambda node: getattr(node, "name", "") != "__init__"):
                self.findings, self.analyzed_callees = {}, set()
                self.step_limit = min(self.step_count + _MAX_STEPS_PER_FUNCTION, _MAX_STEPS_PER_FILE)
                for value, _, line in self.execute_function(function, State(self._build_arguments(function))).returns:
                    self._check_return_value(function, value, line)
                results[function] = self.findings, self.analyzed_callees
        return results

    def _find_route(self, function: ast.AST) -> TaintValue | None:
        decorators = self.decorators[function]
        return next((value for value in decorators if _ROUTE.search(value.name) and "mock" not in value.name), None)

    def _build_arguments(self, function: FunctionNode) -> dict[str, TaintValue]:
        route, variables = self._find_route(function), {}
        variadic = [(arg, None) for arg in (function.args.vararg, function.args.kwarg) if arg]
        is_view = any(parameter.arg == "request" for parameter in function.args.args[:2])
        numeric_names = re.findall(r"<(?:int|float|uuid):(\w+)>", " ".join(route.literals)) if route else []
        for index, (parameter, default) in enumerate([*get_parameters(function), *variadic]):
            name, annotation = parameter.arg, ast.unparse(parameter.annotation) if parameter.annotation else ""
            source = "request" if route or is_view else f"parameter {function.lineno}"
            value = create_source(source, name) if source == "request" else create_source(f"{source} {name}")
            is_method = function in self.method_classes and not has_decorator(function, "staticmethod")
            if index == 0 and (is_method or name == "self"):
                value = self._build_self_argument(function)
            elif name in numeric_names or annotation in _NUMERIC_TYPES:
                value = TaintValue(value.select_taint({"input"}))
            else:
                value = value._replace(name="pathlib.Path()" if "Path" in annotation else name)
            default_value = self.evaluate_default(default)
            variables[name] = value.add_flags("disabled") if "disabled" in default_value.flags else value
        return variables

    def _build_self_argument(self, function: FunctionNode) -> TaintValue:
        cls = self.method_classes.get(function)
        parents = " ".join(parent.name for parent in self.base_classes.get(cls, ()))
        name = getattr(function, "name", "")
        is_handler = "RequestHandler" in parents or re.fullmatch(r"do_[A-Z]+", name) or name in ("get", "post")
        return TaintValue(name="self", definition=cls).add_flags("self", *["handler"] * bool(is_handler))

    def _check_return_value(self, function: FunctionNode, value: TaintValue, line: int) -> None:
        route = self._find_route(function)
        if route and value.items and 0 in value.items and "json" not in value.flags:  # (body, status or headers)
            is_non_html = any(text.startswith(NON_HTML_TYPES) for text in value.literals)
            value = EMPTY_VALUE if is_non_html else value.items[0]
        # FastAPI sends a returned string as JSON; Flask and Bottle send it as HTML.
        is_page = route and ("fastapi" not in route.name or "HTMLResponse" in ast.dump(function.decorator_list[0]))  # type: ignore[union-attr]
        is_page = is_page and not value.flags & {"collection", "json"}
        if route and not is_page and "html" not in value.flags:
            return
        taint = value.select_taint({"markup", "tags"} if is_page else {"markup"})
        if taint and getattr(function, "name", "") != "__repr__":
            self.report_finding(79, line, f"Untrusted text is returned as HTML. {get_html_advice(taint)}", taint)
        if "path" in value.flags and value.name.startswith("pathlib.") and (taint := value.select_taint(PATH)):
            self.report_finding(22, line, f"A path built from untrusted text is returned. {PATH_ADVICE}", taint)
