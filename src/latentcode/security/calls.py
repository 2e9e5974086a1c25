"""Interprocedural analysis: calls to the file's own functions and classes, and dispatch to the library models."""

import ast
from collections import ChainMap
from functools import reduce

from latentcode.languages.python.syntax import Definition, Function
from latentcode.security import certificates, guards, library_models, sinks
from latentcode.security.expressions import get_variable_name, has_checked_members
from latentcode.security.hazards import CODE, DATA, HTML, PATH, URL
from latentcode.security.lattice import create_literal, create_source, join_values, merge_values
from latentcode.security.scopes import Scope, State
from latentcode.security.statements import StatementAnalyzer
from latentcode.security.taint_values import CLEAN, EMPTY_VALUE, UNKNOWN, Call, TaintValue, split_names

FunctionNode = Function | ast.Lambda
_MAX_CALL_DEPTH = 8
_MUTATING_METHODS = split_names("append extend add insert update setdefault appendleft put")
_EXIT_FUNCTIONS = split_names("sys.exit exit quit os._exit abort flask.abort bottle.abort quart.abort")
_REQUEST_FIELDS = split_names("path headers rfile requestline")


def get_parameters(function: FunctionNode) -> list[tuple[ast.arg, ast.expr | None]]:
    """Return each named parameter of `function` with its default, or with None if it has none."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults, *arguments.kw_defaults]
    return list(zip([*positional, *arguments.kwonlyargs], defaults, strict=True))


def has_decorator(function: FunctionNode, name: str) -> bool:
    """Return whether `function` has the decorator `name`."""
    return any(get_variable_name(decorator) == name for decorator in getattr(function, "decorator_list", ()))


class CallAnalyzer(StatementAnalyzer):
    """Evaluates a call to a local function by analyzing its body with the caller's arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.defining_scopes: dict[FunctionNode, Scope] = {}  # the scope that encloses each definition
        self.method_classes: dict[ast.AST | None, ast.ClassDef] = {}  # the class of each method
        self.members: dict[ast.AST | None, dict[str, TaintValue]] = {}
        self.base_classes: dict[ast.AST | None, list[TaintValue]] = {}
        self.decorators: dict[ast.AST, list[TaintValue]] = {}
        self.analyzed_callees: set[ast.AST] = set()  # analyzed with a caller's arguments
        self.skipped_callees: set[ast.AST] = set()
        self.bare_context_lines: set[int] = set()
        self.step_limit = 0
        self._call_stack: list[FunctionNode] = []

    def evaluate_definition(self, node: ast.Lambda | Definition) -> TaintValue:
        """Record the function or class `node`, evaluate its header, and return the value that refers to it."""
        self.decorators[node] = [self.evaluate(decorator) for decorator in getattr(node, "decorator_list", ())]
        for field in ("args", "keywords", "type_params"):  # defaults, annotations, the metaclass and bounds
            children = getattr(node, field, [])
            for child in children if isinstance(children, list) else [children]:
                self.evaluate_children(child)
        self.evaluate(getattr(node, "returns", None))
        if not isinstance(node, ast.ClassDef):
            self.defining_scopes[node] = self.scope
            return TaintValue(definition=node)
        parents = [self.evaluate(base) for base in node.bases]
        outer_scope, self.scope = self.scope, Scope(State(), self.scope)
        self.execute_block(node.body)
        members, self.scope = self.scope.state.variables, outer_scope
        for method in (child for child in node.body if isinstance(child, Function)):
            self.defining_scopes[method], self.method_classes[method] = outer_scope, node
        inherited = ChainMap(*(self.members.get(parent.definition, {}) for parent in reversed(parents)))
        self.members[node] = {**inherited, **members}
        ancestors = [base for parent in parents for base in self.base_classes.get(parent.definition, ())]
        self.base_classes[node] = (parents + ancestors)[:20]
        # The name lists the base classes, so that a subclass of SafeLoader is recognized.
        return TaintValue(name=" ".join(parent.name for parent in parents)[-120:], definition=node)

    def get_member(self, owner: TaintValue, name: str) -> TaintValue:
        """Return the attribute `name` of `owner`, which is a local class or an instance of one."""
        classes = [owner.definition, *(parent.definition for parent in self.base_classes.get(owner.definition, ()))]
        values = [self.instance_fields[cls, name] for cls in classes if (cls, name) in self.instance_fields]
        if declared := self.members.get(owner.definition, {}).get(name):
            if isinstance(declared.definition, Function) and has_decorator(declared.definition, "property"):
                getter = declared._replace(owner=owner)
                return self.evaluate_local_call(getter, Call("", "", owner, [], {}, 0)) or EMPTY_VALUE
            values.append(declared._replace(owner=owner))
        if values:
            return reduce(join_values, values)
        is_handler = "handler" in owner.flags
        if name == "request" or (is_handler and name in _REQUEST_FIELDS):
            return create_source("request", name)._replace(name="request")
        unknown = owner.derive_value(name) if owner.taint else create_source("unknown", name, hazards=CODE | DATA)
        return unknown._replace(name=f"{'handler' if is_handler else owner.name}.{name}")

    def evaluate_call(self, node: ast.Call) -> TaintValue:
        """Analyze the call `node`, report any sink that it reaches, and return its result."""
        receiver, state = EMPTY_VALUE, self.scope.state
        if isinstance(node.func, ast.Attribute):
            receiver = self.evaluate(node.func.value)
            callee = self.evaluate_attribute(receiver, node.func.attr)
            name = callee.name if callee.name.endswith(node.func.attr) else f"{receiver.name}.{node.func.attr}"
            if receiver.name and {origin for origin, _ in receiver.taint} == {("unknown", receiver.name)}:
                is_accessor = node.func.attr in ("read", "decode", "strip", "get")
                receiver = receiver if is_accessor else TaintValue(name=receiver.name)
        else:
            callee = self.evaluate(node.func)
            name = min(callee.literals & library_models.INDIRECT_SINKS, default=callee.name)
        if name == "os.getenv" or callee.select_taint(DATA) == {(("unknown", name), "objects")}:
            receiver = TaintValue(callee.taint)  # the result of an undefined function is untrusted too
        args, keywords = [self.evaluate(argument) for argument in node.args], dict[str, TaintValue]()
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            unpacked = {key: item for key, item in (value.items or {}).items() if isinstance(key, str)}
            keywords |= {keyword.arg: value} if keyword.arg else unpacked or {"**": value}
        call = Call(name, name.rpartition(".")[2], receiver, args, keywords, node.lineno)
        if isinstance(callee.definition, ast.ClassDef) and "self" not in callee.flags:
            return self._construct_instance(callee, call)
        if result := self.evaluate_local_call(callee, call, any(isinstance(arg, ast.Starred) for arg in node.args)):
            return result
        if call.method in _MUTATING_METHODS and isinstance(node.func, ast.Attribute):
            added = merge_values(call.inputs)
            if "archive" in added.flags and has_checked_members(added, state.cleared):
                added = EMPTY_VALUE
            self.update_in_place(node.func.value, added)
        elif call.method == "write" and "StringIO" in receiver.name and isinstance(node.func, ast.Attribute):
            self.update_in_place(node.func.value, merge_values(args))
        return self._evaluate_library_call(call)

    def _evaluate_library_call(self, call: Call) -> TaintValue:
        state, first = self.scope.state, call.get_argument(0)
        forwarded = first.name, first.name.rpartition(".")[2], EMPTY_VALUE, call.args[1:]  # for partial and map
        if call.name == "functools.partial" and first.name:  # check the bound arguments now, and the others at the call
            self._evaluate_library_call(Call(*forwarded, call.keywords, call.line))
            return TaintValue(name="" if "Loader" in call.keywords else first.name)
        if call.name == "map" and len(call.args) == 2:
            item_call = Call(*forwarded, {}, call.line)
            return self.evaluate_local_call(first, item_call) or self._evaluate_library_call(item_call)
        if call.name == "__import__" and first.text:
            return library_models.resolve_import(first.text)
        if call.name == "super" and (parents := self.base_classes.get(self.method_classes.get(self.scope.function))):
            return parents[0].add_flags("self")
        if call.receiver.taint or any(value.taint for value in call.inputs):
            for cwe, taint, message in sinks.check_sinks(call):
                if not (call.method.startswith("extract") and has_checked_members(call.receiver, state.cleared)):
                    self.report_finding(cwe, call.line, message, taint)
        if tls_message := certificates.check_tls_call(call):
            self.report_finding(295, call.line, tls_message)
        if certificates.is_bare_context(call):
            self.bare_context_lines.add(call.line)
        self.configures_verification |= "server_side" in call.keywords or call.method == "load_cert_chain"
        if call.name in _EXIT_FUNCTIONS:
            state.is_reachable = False
        elif call.method == "relative_to":  # raises ValueError for a path outside the base
            state.cleared |= guards.check_containment(call.receiver, first, self.base_origins)
        elif call.name in ("int", "float", "uuid.UUID"):  # these raise ValueError for other text
            state.cleared |= first.select_taint(PATH | CODE | URL | HTML - {"markup"})
        elif call.method == "visit" and "syntax" in first.flags:
            self._evaluate_node_visitor(call)
        return guards.evaluate_predicate(call, self.base_origins) or library_models.model_call(call, self.base_origins)

    def _evaluate_node_visitor(self, call: Call) -> None:
        """Apply the guards of an `ast.NodeVisitor` that raises on disallowed nodes."""
        members = self.members.get(call.receiver.definition, {})
        if visitor := members.get("generic_visit"):
            self.evaluate_local_call(visitor._replace(owner=call.receiver), call)
        for name, hazards in (("visit_Call", CODE), ("visit_Attribute", {"attributes"})):
            method = members.get(name, EMPTY_VALUE).definition
            if method and any(isinstance(node, ast.Raise) for node in ast.walk(method)):
                self.scope.state.cleared |= call.args[0].select_taint(hazards)

    def _construct_instance(self, cls: TaintValue, call: Call) -> TaintValue:
        members, instance = self.members.get(cls.definition, {}), cls.add_flags("self")
        if cls.name.endswith("Unpickler") and not _is_allow_list(members.get("find_class", EMPTY_VALUE).definition):
            self._evaluate_library_call(call._replace(name="pickle.Unpickler", method="Unpickler"))
        if "__init__" in members:
            self.evaluate_local_call(members["__init__"]._replace(owner=instance), call)
            return instance
        return instance._replace(taint=merge_values(call.inputs).taint)

    def evaluate_local_call(self, callee: TaintValue, call: Call, has_star_args: bool = False) -> TaintValue | None:
        """Return the result of `call`, or None if `callee` is not defined in this file.

        With `has_star_args`, each unbound parameter gets the taint of all arguments.
        """
        function, inputs = callee.definition, merge_values(call.inputs)
        if not isinstance(function, FunctionNode):
            return None
        has_tree = any("syntax" in value.flags for value in call.args)
        is_recursive = function in self._call_stack
        if is_recursive and has_tree:  # a recursive AST validator: assume that it holds for the subtrees
            self.scope.state.cleared |= inputs.select_taint(CODE)
            return TaintValue(if_true=inputs.select_taint(CODE))
        if is_recursive or len(self._call_stack) >= _MAX_CALL_DEPTH or self.step_count > self.step_limit:
            self.skipped_callees.add(function)
            return inputs.derive_value("()")
        is_private = getattr(function, "name", "_").startswith("_") or self.defining_scopes[function].function
        if inputs.select_taint({"input"}) or (is_private and getattr(function, "name", "") != "__init__"):
            self.analyzed_callees.add(function)
        args = [value.add_flags("walked") if has_tree and _is_tree_walker(function) else value for value in call.args]
        is_bound = callee.owner and ("self" in callee.owner.flags or has_decorator(function, "classmethod"))
        if callee.owner and is_bound and not has_decorator(function, "staticmethod"):
            args.insert(0, callee.owner)
        variables = {parameter.arg: inputs for parameter in (function.args.vararg, function.args.kwarg) if parameter}
        if function.args.kwarg:
            keywords = merge_values(call.keywords.values())
            variables[function.args.kwarg.arg] = keywords._replace(items=call.keywords or None)
        for index, (parameter, default) in enumerate(get_parameters(function)):
            value = args[index] if index < len(args) else call.keywords.get(parameter.arg)
            is_unpacked = has_star_args or "**" in call.keywords
            variables[parameter.arg] = value or (inputs if is_unpacked else self.evaluate_default(default))
        return self._merge_returns(self.execute_function(function, State(variables, self.scope.state.cleared)))

    def evaluate_default(self, node: ast.expr | None) -> TaintValue:
        """Return the value of the parameter default `node` if it is a constant, a name or an attribute."""
        return self.evaluate(node) if isinstance(node, ast.Constant | ast.Name | ast.Attribute) else EMPTY_VALUE

    def execute_function(self, function: FunctionNode, state: State) -> Scope:
        """Analyze the body of `function` from `state`, and return its final scope."""
        outer_scope, scope = self.scope, Scope(state, self.defining_scopes[function], function)
        self.scope = scope
        self._call_stack.append(function)
        self.step_count += 1
        if isinstance(function, ast.Lambda):
            scope.returns.append((self.evaluate(function.body), scope.state.cleared, function.lineno))
        else:
            self.execute_block(function.body)
            if scope.state.is_reachable:
                scope.returns.append((create_literal(None), scope.state.cleared, function.lineno))
        self._call_stack.pop()
        self.scope = outer_scope
        return scope

    def _merge_returns(self, scope: Scope) -> TaintValue:
        """Return the joined return value of `scope`, and apply to the caller the guards that precede every return."""
        if not scope.returns:
            return EMPTY_VALUE
        self.scope.state.cleared |= frozenset.intersection(*(cleared for _, cleared, _ in scope.returns))
        true = [cleared | value.if_true for value, cleared, _ in scope.returns if not value.is_falsy]
        maybe_false = [entry for entry in scope.returns if entry[0].is_falsy or entry[0].constant is UNKNOWN]
        false = [cleared | value.if_false for value, cleared, _ in maybe_false]
        if_true, if_false = (frozenset.intersection(*guards) if guards else CLEAN for guards in (true, false))
        result = reduce(join_values, (value for value, _, _ in scope.returns))
        return result._replace(if_true=if_true, if_false=if_false)


def _is_tree_walker(function: FunctionNode) -> bool:
    name = getattr(function, "name", "")
    calls = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
    return name in ("visit", "generic_visit") or name in (get_variable_name(node).rpartition(".")[2] for node in calls)


def _is_allow_list(find_class: ast.AST | None) -> bool:
    """Return whether `find_class` raises by default or for unlisted classes. A deny list is not a guard."""
    if not isinstance(find_class, Function):
        return False
    branches = (node for node in ast.walk(find_class) if isinstance(node, ast.If))
    conditions = [branch.test for branch in branches if isinstance(branch.body[-1], ast.Raise)]
    if any(isinstance(node, ast.NotIn | ast.NotEq | ast.Not) for test in conditions for node in ast.walk(test)):
        return True
    last = find_class.body[-1]
    while isinstance(last, ast.If | ast.Try):
        last = (last.orelse or last.body)[-1]
    return not (isinstance(last, ast.Return) and ("find_class" in ast.dump(last) or "getattr" in ast.dump(last)))
