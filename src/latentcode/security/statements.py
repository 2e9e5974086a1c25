"""Abstract execution of statements: assignments, branches, loops and early exits."""

import ast
from collections.abc import Sequence

from latentcode.languages.python.syntax import Definition
from latentcode.security.certificates import ENVIRONMENT_SWITCHES, check_tls_setting
from latentcode.security.expressions import ExpressionAnalyzer, get_loop_item, get_variable_name
from latentcode.security.findings import Finding
from latentcode.security.hazards import HAZARDS
from latentcode.security.lattice import create_literal, join_values, merge_values
from latentcode.security.library_models import get_element, resolve_import
from latentcode.security.scopes import join_states
from latentcode.security.sinks import NON_HTML_TYPES
from latentcode.security.taint_values import CLEAN, EMPTY_VALUE, UNKNOWN, Taint, TaintValue


class StatementAnalyzer(ExpressionAnalyzer):
    """Executes statements on the current `State` and collects findings."""

    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[Finding, Taint] = {}
        self.instance_fields: dict[tuple[ast.AST | None, str], TaintValue] = {}  # the join of all assigned values
        self.has_shared_taint = False  # a tainted value was stored where another function can read it
        self.configures_verification = False  # the file sets `verify_mode`, or wraps a server's socket
        self.step_count = 0
        self._loop_depth = 0

    def report_finding(self, cwe: int, line: int, message: str, taint: Taint = CLEAN) -> None:
        """Record a finding of `cwe` at `line` with `message`, caused by `taint`."""
        finding = Finding(cwe, line, message)
        self.findings[finding] = self.findings.get(finding, CLEAN) | taint

    def execute_block(self, body: Sequence[ast.stmt]) -> None:
        """Analyze the reachable statements of `body`, and all of its definitions."""
        for statement in body:
            if self.scope.state.is_reachable or isinstance(statement, Definition):
                self.step_count += 1
                self._execute_statement(statement)

    def _execute_statement(self, node: ast.stmt) -> None:
        scope, variables = self.scope, self.scope.state.variables
        match node:
            case ast.Assign() | ast.AnnAssign() if node.value:
                value = self.evaluate(node.value)
                self.evaluate(getattr(node, "annotation", None))
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.assign_target(target, value)
            case ast.Expr():
                self.evaluate(node.value)
            case ast.AugAssign():
                self.assign_target(node.target, self.evaluate(ast.BinOp(node.target, node.op, node.value)))
            case ast.Return():
                value = self.evaluate(node.value) if node.value else create_literal(None)
                if scope.state.is_reachable:
                    scope.returns.append((value, scope.state.cleared, node.lineno))
                scope.state.is_reachable = False
            case ast.Raise():
                self.evaluate_children(node)
                scope.state.is_reachable = False
            case ast.Break() | ast.Continue():
                (scope.breaks if isinstance(node, ast.Break) else scope.continues).append(scope.state.fork_branch())
                scope.state.is_reachable = False
            case ast.Assert():
                test = self.evaluate(node.test)
                failed_state, passed_state = scope.state.fork_branch(test.if_false), scope.state
                scope.state = failed_state
                self.evaluate(node.msg)
                scope.state = passed_state
                scope.state.cleared |= test.if_true
            case ast.If():
                self._execute_if(node)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._execute_loop(node)
            case ast.Try() | ast.TryStar():
                self._execute_try(node)
            case ast.Match():
                self._execute_match(node)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    value = self.evaluate(item.context_expr)
                    if item.optional_vars:
                        self.assign_target(item.optional_vars, value)
                self.execute_block(node.body)
                state = scope.state
                state.is_reachable = state.is_reachable or any("suppress" in ast.dump(item) for item in node.items)
            case ast.Import():
                for alias in node.names:
                    package = alias.name.partition(".")[0]
                    variables[alias.asname or package] = resolve_import(alias.name if alias.asname else package)
            case ast.ImportFrom():
                for alias in node.names:
                    variables[alias.asname or alias.name] = resolve_import(f"{node.module or ''}.{alias.name}")
                    self.star_import_module = (node.module or "") if alias.name == "*" else self.star_import_module
            case ast.Global() | ast.Nonlocal():
                scope.nonlocal_names.update(node.names)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                scope.state.variables[node.name] = self.evaluate_definition(node)
            case _:
                self.evaluate_children(node)

    def assign_target(self, target: ast.expr, value: TaintValue) -> None:
        """Bind `value` to the assignment `target`, and check it if it is a TLS setting or a content type."""
        variables = self.scope.state.variables
        if value.text.startswith(NON_HTML_TYPES):
            self._retract_html_findings(target)
        match target:
            case ast.Name():
                if target.id in self.scope.nonlocal_names:
                    self.update_in_place(target, value)
                else:
                    variables[target.id] = value
            case ast.Tuple() | ast.List():
                has_star = any(isinstance(element, ast.Starred) for element in target.elts)
                for index, element in enumerate(target.elts):
                    element_value = merge_values([value]) if has_star else get_element(value, create_literal(index))
                    self.assign_target(element, element_value)
            case ast.Starred():
                self.assign_target(target.value, value)
            case ast.Attribute():
                self._check_setting(target.attr, value, target.lineno)
                owner = self.evaluate(target.value)
                if isinstance(owner.definition, ast.ClassDef):
                    previous = self.instance_fields.get((owner.definition, target.attr), value)
                    self.instance_fields[owner.definition, target.attr] = join_values(previous, value)
                    is_constructor = getattr(self.scope.function, "name", "") == "__init__"
                    self.has_shared_taint |= bool(value.taint) and not is_constructor
                if variable := get_variable_name(target):
                    variables[variable] = value
            case ast.Subscript():
                key, container = self.evaluate(target.slice), self.evaluate(target.value)
                if key.text in ENVIRONMENT_SWITCHES:
                    self._check_setting(key.text, value, target.lineno)
                # A loop that sanitizes each entry.
                if key.taint and key.taint <= container.taint | container.derive_value("0").taint:
                    self.scope.state.cleared |= container.select_taint(HAZARDS - {hazard for _, hazard in value.taint})
                is_constant = key.constant is not UNKNOWN
                items = {**(container.items or {}), key.constant: value} if is_constant else None
                self.update_in_place(target.value, value, items)

    def update_in_place(self, target: ast.expr, value: TaintValue, items: dict | None = None) -> None:
        """Merge `value` into the variable `target`, as a mutating method does, and set its known `items`."""
        while isinstance(target, ast.Subscript):
            target, items = target.value, None
        if not get_variable_name(target):
            return
        old = self.evaluate(target)
        merged = merge_values([old, value])
        flags = old.flags | merged.flags
        new = old._replace(taint=merged.taint, literals=merged.literals, flags=flags, constant=UNKNOWN, items=items)
        if isinstance(target, ast.Name):
            scope = self.scope.find_defining_scope(target.id) or self.scope
            scope.state.variables[target.id] = new
            self.has_shared_taint |= scope is not self.scope and bool(value.taint)
        else:
            self.assign_target(target, new)

    def _retract_html_findings(self, target: ast.expr) -> None:
        """Remove the CWE-79 findings of the response `target`, which was assigned a non-HTML content type."""
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        flags = self.evaluate(target).flags
        for finding in [entry for entry in self.findings if entry.cwe == 79 and f"response {entry.line}" in flags]:
            del self.findings[finding]

    def _check_setting(self, name: str, value: TaintValue, line: int) -> None:
        self.configures_verification |= name == "verify_mode" or (name == "check_hostname" and value.constant is True)
        if message := check_tls_setting(name, value):
            self.report_finding(295, line, message)

    def _execute_if(self, node: ast.If) -> None:
        scope, end_states = self.scope, []
        rest: list[ast.stmt] = [node]
        while len(rest) == 1 and isinstance(branch := rest[0], ast.If):  # a long `elif` chain must not recurse
            test, before = self.evaluate(branch.test), scope.state
            scope.state = before.fork_branch(test.if_true)
            self.execute_block(branch.body)
            end_states.append(scope.state)
            scope.state, rest = before, branch.orelse
            before.cleared |= test.if_false
        self.execute_block(rest)
        scope.state = join_states([*end_states, scope.state])

    def _execute_loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        scope, outer_jumps = self.scope, (self.scope.continues, self.scope.breaks)
        initial_guards = scope.state.cleared
        self._loop_depth += 1
        # A second iteration propagates loop-carried taint. Deeper nesting gets one, to avoid exponential time.
        for _ in range(2 if self._loop_depth <= 2 else 1):
            before, scope.continues, scope.breaks = scope.state, [], []
            scope.state = before.fork_branch()
            if isinstance(node, ast.While):
                source = self.evaluate(node.test)
                scope.state.cleared |= source.if_true
            else:
                self.assign_target(node.target, get_loop_item(source := self.evaluate(node.iter)))
            start = dict(scope.state.variables)
            self.execute_block(node.body)
            after = join_states([scope.state, *scope.continues])
            if not isinstance(node, ast.While) and after.is_reachable:
                # A guard on each item clears the iterable, and a loop over a literal collection always runs.
                before.cleared, before.is_reachable = after.cleared, bool(source.taint) or not source.literals
            scope.state = join_states([before, after])
            if not any(value.taint - start.get(name, value).taint for name, value in after.variables.items()):
                break
        if isinstance(node, ast.While):
            scope.state.cleared |= self.evaluate(node.test).if_false
            scope.state.is_reachable &= source.constant is not True
        self._loop_depth -= 1
        breaks = scope.breaks
        scope.continues, scope.breaks = outer_jumps
        self.execute_block(node.orelse)
        if not isinstance(node, ast.While):  # the items after a `break` were never checked
            sources = {origin[0] for origin, _ in source.taint}
            for state in breaks:
                state.cleared = initial_guards | {entry for entry in state.cleared if entry[0][0] not in sources}
        scope.state = join_states([scope.state, *breaks])

    def _execute_try(self, node: ast.Try | ast.TryStar) -> None:
        scope, before = self.scope, self.scope.state.fork_branch()
        self.execute_block(node.body)
        failed = scope.state.fork_branch()
        failed.is_reachable, failed.cleared = True, before.cleared
        failed = join_states([before, failed])
        self.execute_block(node.orelse)
        end_states = [scope.state]
        for handler in node.handlers:
            scope.state = failed.fork_branch()
            self.evaluate(handler.type)
            if handler.name:
                scope.state.variables[handler.name] = EMPTY_VALUE
            self.execute_block(handler.body)
            end_states.append(scope.state)
        scope.state = join_states(end_states)
        is_reachable, scope.state.is_reachable = scope.state.is_reachable, True
        self.execute_block(node.finalbody)
        scope.state.is_reachable &= is_reachable

    def _execute_match(self, node: ast.Match) -> None:
        subject, before, end_states = self.evaluate(node.subject), self.scope.state, []
        for case in node.cases:
            options = case.pattern.patterns if isinstance(case.pattern, ast.MatchOr) else [case.pattern]
            is_constant = all(isinstance(option, ast.MatchValue) for option in options)
            self.scope.state = before.fork_branch(subject.select_taint(HAZARDS) if is_constant else CLEAN)
            for pattern in ast.walk(case.pattern):
                if isinstance(pattern, ast.MatchAs | ast.MatchStar) and pattern.name:
                    self.scope.state.variables[pattern.name] = subject.derive_value(pattern.name)
            self.scope.state.cleared |= self.evaluate(case.guard).if_true
            self.execute_block(case.body)
            end_states.append(self.scope.state)
            if isinstance(case.pattern, ast.MatchAs) and not (case.pattern.pattern or case.guard):
                before.is_reachable = False
        self.scope.state = join_states([*end_states, before])
