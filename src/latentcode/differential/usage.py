"""Infer the shapes of parameters from how a program uses them. The program is only parsed, never run."""

import ast
from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress

from latentcode.differential import usage_rules as rules
from latentcode.differential.annotations import apply_annotation, get_type_kinds
from latentcode.differential.library_usage import infer_function_result, infer_method_result
from latentcode.differential.shapes import (
    ATTRIBUTE,
    ELEMENT,
    FIELD,
    KEY,
    POSITION,
    RESULT,
    VALUE,
    Shape,
    get_value_kind,
)

type Function = ast.FunctionDef | ast.AsyncFunctionDef
type Scope = ChainMap[str, Shape]
_MAX_INLINED_CALLS = 200
_MAX_EXPRESSIONS = 20_000  # some are visited repeatedly, which is exponential in the length of a method chain
_LITERALS = (ast.Constant, ast.List, ast.Dict, ast.Set, ast.Tuple)


class UsageAnalyzer:
    """A flow-insensitive abstract interpreter for one program, whose abstract values are shapes."""

    def __init__(self, module: ast.Module) -> None:
        self._functions = {
            node.name: node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
        self._scope: Scope = ChainMap()
        self._active_calls: dict[Function, Sequence[Shape]] = {}
        self._returned: list[Shape] = []
        self._inlined_count = self._expression_count = 0
        for statement in module.body:
            if isinstance(statement, ast.Assign | ast.AnnAssign | ast.ClassDef):
                with suppress(RecursionError):
                    self._visit_node(statement)
        self._expression_count = 0  # large constants must not use up the functions' budget

    def analyze_function(self, function: Function, arguments: Sequence[Shape], keep_scope: bool = False) -> Shape:
        """Add to `arguments` what `function` does with them, and return the shape of its result.

        With `keep_scope`, its variables stay visible to the next function analysed, which is its closure.
        """
        if function in self._active_calls:
            for argument, outer_argument in zip(arguments, self._active_calls[function], strict=False):
                if argument is not outer_argument:
                    argument.recursion_target = outer_argument
            return Shape()
        self._inlined_count += 1
        if self._inlined_count > _MAX_INLINED_CALLS:
            return Shape()
        outer_scope, outer_returned = self._scope, self._returned
        self._scope, self._returned, self._active_calls[function] = self._scope.new_child(), [], arguments
        for parameter, shape in zip(get_parameters(function), arguments, strict=False):
            self._bind_target(ast.Name(parameter.arg), shape)
            apply_annotation(shape, parameter.annotation)
        for statement in function.body:
            with suppress(RecursionError):  # an expression nested hundreds deep gives no evidence
                self._visit_node(statement)
        result = next(iter(self._returned), Shape())
        self._scope, self._returned = self._scope if keep_scope else outer_scope, outer_returned
        self._active_calls.pop(function, None)
        return result

    def _visit_node(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._record_assignment(target, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._record_assignment(target, value)
            case ast.AugAssign(target, operator, value):
                self._infer_shape(ast.BinOp(target, operator, value))
            case ast.For(target, iterable, body) | ast.AsyncFor(target, iterable, body):
                votes = {"async_iterator": 10.0} if isinstance(node, ast.AsyncFor) else rules.SEQUENCE
                self._bind_target(target, self._infer_shape(iterable).vote(**votes).get_child(ELEMENT))
                for statement in body:
                    self._visit_node(statement)
            case ast.withitem(expression, ast.expr() as target):
                self._bind_target(target, self._infer_shape(expression))
            case ast.Return(ast.expr() as value):
                self._returned.append(self._infer_shape(value))
            case ast.ExceptHandler(ast.Name(name)) if name in self._scope:
                self._scope[name].vote(exception=6)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                if self._active_calls:  # a closure: it may use the enclosing function's parameters
                    self.analyze_function(node, [Shape() for _ in get_parameters(node)])
            case ast.expr():
                self._infer_shape(node)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._visit_node(child)

    def _record_assignment(self, target: ast.expr, value: ast.expr) -> None:
        shape = self._infer_shape(value)
        if isinstance(target, ast.Name) and target.id in self._scope and isinstance(value, _LITERALS):
            self._scope[target.id].link(shape)  # a default: the variable still describes the parameter
        else:
            self._bind_target(target, shape)

    def _bind_target(self, target: ast.expr, shape: Shape) -> None:
        match target:
            case ast.Name(name):
                self._scope[name] = shape
                shape.names.append(name)
            case ast.Attribute(ast.Name("self"), name):
                self._scope.maps[-1].setdefault(f"self.{name}", shape).link(shape)
            case ast.Tuple(targets) | ast.List(targets):
                shape.vote(row=3)
                for index, item in enumerate(targets):
                    if not isinstance(item, ast.Starred):
                        self._bind_target(item, shape.get_child((POSITION, index)))
            case ast.Subscript(container, ast.Constant(str() as name)) if (FIELD, name) not in self._infer_shape(
                container
            ).children:
                self._infer_shape(target).vote(output=1).link(shape)
            case _:
                self._infer_shape(target).link(shape)

    def _infer_shape(self, node: ast.AST) -> Shape:
        self._expression_count += 1
        if self._expression_count > _MAX_EXPRESSIONS:
            return Shape()
        match node:
            case ast.Name(name):
                return self._scope.get(name) or self._scope.get(f"self.{name}") or Shape()
            case ast.Constant(value) if (kind := get_value_kind(value)) and value is not None:
                return Shape(constants=[value]).vote(**{kind: 2})
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return self._infer_sequence(items)
            case ast.Dict(keys, values):
                mapping = Shape().vote(dict=3)
                mapping.children[KEY] = self._infer_sequence([key for key in keys if key]).get_child(ELEMENT)
                mapping.children[VALUE] = self._infer_sequence(values).get_child(ELEMENT)
                return mapping
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._infer_comprehension(node)
            case ast.Attribute(ast.Name("self" | "cls"), name):
                return self._scope.get(f"self.{name}") or self._scope.get(name) or Shape()
            case ast.Attribute(receiver, name):
                return self._infer_attribute(self._infer_shape(receiver), name)
            case ast.Subscript(container, index):
                return self._infer_subscript(self._infer_shape(container), index)
            case ast.Call():
                return self._infer_call(node)
            case ast.Await(ast.Call(function) as call):
                self._infer_shape(function).vote(async_callable=10)
                return self._infer_shape(call)
            case ast.Await(value):
                return self._infer_shape(value).vote(coroutine=8).get_child(RESULT)
            case ast.Starred(value):
                return self._infer_shape(value).vote(list=1).get_child(ELEMENT)
            case ast.BinOp(left, operator, right):
                return self._infer_arithmetic(self._infer_shape(left), operator, self._infer_shape(right), right)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return self._infer_shape(ast.Constant(-value))
            case ast.UnaryOp(ast.USub(), operand):
                return self._infer_shape(operand).vote(**rules.NUMBER)
            case ast.Compare(left, operators, comparators):
                for first, comparison, second in zip([left, *comparators], operators, comparators, strict=False):
                    self._apply_comparison(self._infer_shape(first), comparison, second)
                return Shape()
            case ast.BoolOp(_, values):
                return next(iter([self._infer_shape(value) for value in values]))
            case ast.IfExp(test, body, alternative):
                shapes = [self._infer_shape(part) for part in (test, body, alternative)]
                return shapes[2 if isinstance(body, _LITERALS) else 1]
            case ast.NamedExpr(target, value):
                self._bind_target(target, shape := self._infer_shape(value))
                return shape
        for child in ast.iter_child_nodes(node):
            self._infer_shape(child)
        return Shape()

    def _infer_sequence(self, items: Sequence[ast.expr]) -> Shape:
        sequence = Shape().vote(list=1)
        element = sequence.get_child(ELEMENT)
        for index, item in enumerate(items[:50]):
            shape = sequence.children[POSITION, index] = self._infer_shape(item)
            if isinstance(item, ast.Constant):
                element.constants += shape.constants
                element.votes |= shape.votes
        return sequence

    def _infer_comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Shape:
        for generator in node.generators:
            loop = ast.AsyncFor if generator.is_async else ast.For
            self._visit_node(loop(generator.target, generator.iter, list(map(ast.Expr, generator.ifs))))
        if isinstance(node, ast.DictComp):
            return Shape(
                children={KEY: self._infer_shape(node.key), VALUE: self._infer_shape(node.value or node.key)}
            ).vote(dict=3)
        return Shape(children={ELEMENT: self._infer_shape(node.elt)})

    def _infer_attribute(self, receiver: Shape, name: str) -> Shape:
        votes = rules.VOTES_BY_ATTRIBUTE.get(name, {})
        if "timedelta" in votes:
            for operand in receiver.operands:
                operand.vote(**({"date": 4} if name == "days" else {"datetime": 5}))
        receiver.vote(**votes)
        if name in rules.TYPE_PRESERVING_METHODS:
            return receiver
        return Shape() if votes else receiver.vote(object=0.5).get_child((ATTRIBUTE, name))

    def _infer_subscript(self, container: Shape, index: ast.expr) -> Shape:
        match index:
            case ast.Slice():
                for bound in ast.iter_child_nodes(index):
                    self._infer_shape(bound).vote(int=2)
                return container.vote(**rules.SEQUENCE)
            case ast.Constant(str() as name):
                return container.vote(record=4).get_child((FIELD, name))
            case ast.Constant(int() as position) if 0 <= position < 6:
                item = container.vote(list=0.5, row=0.6, str=0.2).get_child((POSITION, position))
                item.link(container.get_child(ELEMENT))
                return item
            case ast.Compare() | ast.Tuple() | ast.List() if container.votes["frame"] or container.votes["record"]:
                self._infer_shape(index)
                return container
        key = self._infer_shape(index)
        if container.votes["frame"] or container.votes["dict"] > container.votes["list"]:
            container.get_child(KEY).link(key)
            return container.get_child(VALUE)
        container.vote(dict=0.3, **rules.SEQUENCE).get_child(VALUE).link(container.get_child(ELEMENT))
        key.vote(int=0.3)
        return container.get_child(ELEMENT)

    def _infer_arithmetic(self, left: Shape, operator: ast.operator, right: Shape, right_node: ast.expr) -> Shape:
        if right.votes["timedelta"] >= 10:
            return left.vote(date=3, datetime=1.5)
        if isinstance(operator, ast.Div) and (left.votes["file"] or left.votes["directory"]):
            left.vote(directory=8)
            return Shape()
        is_integer = isinstance(operator, ast.FloorDiv | ast.Mod | ast.LShift | ast.RShift | ast.BitXor)
        for side in (left, right):
            side.vote(**({"int": 2} if is_integer else {"int": 0.2} if isinstance(operator, ast.Add) else rules.NUMBER))
        if isinstance(operator, ast.Add | ast.Sub) or right.votes["decimal"] or left.votes["decimal"]:
            left.link(right)
        elif isinstance(right_node, ast.Constant):
            left.constants += right.constants
        return Shape(operands=[left, right], peers=[left]) if isinstance(operator, ast.Sub) else left

    def _apply_comparison(self, left: Shape, operator: ast.cmpop, right_node: ast.expr) -> None:
        right = self._infer_shape(right_node)
        if isinstance(right_node, ast.Constant) and right_node.value is None:
            left.alternatives.append("none")
        elif not isinstance(operator, ast.In | ast.NotIn):
            left.link(right)
        elif isinstance(right_node, ast.Constant) and isinstance(right_node.value, str):
            left.vote(str=2).constants += right_node.value
        else:
            left.link(right.get_child(KEY if right.votes["dict"] else ELEMENT))
            right.vote(list=0.3).fragments += [text for text in left.constants if isinstance(text, str)]

    def _infer_call(self, call: ast.Call) -> Shape:
        arguments = [self._infer_shape(argument) for argument in call.args]
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        is_own = receiver is None or getattr(receiver, "id", None) in ("self", "cls")
        for keyword in call.keywords:
            self._apply_keyword(keyword, name, arguments or [self._infer_shape(receiver or ast.Constant(None))])
        if name == "isinstance" and len(arguments) == 2:
            arguments[0].alternatives += get_type_kinds(call.args[1])
            return Shape()
        if name in ("map", "filter") and len(arguments) == 2:
            element = arguments[1].vote(**rules.SEQUENCE).get_child(ELEMENT)
            result = self._apply_callback(call.args[0], element)
            return Shape(children={ELEMENT: result if name == "map" else element})
        if is_own and (callback := self._scope.get(name if receiver is None else f"self.{name}")):
            return callback.vote(callable=6).get_child(RESULT)
        if is_own and name in self._functions:
            return self.analyze_function(self._functions[name], arguments)
        if receiver is None or self._is_module_or_class(receiver):
            return infer_function_result(name, arguments, is_regex=getattr(receiver, "id", None) == "re")
        return infer_method_result(self._infer_shape(receiver), name, arguments)

    def _apply_keyword(self, keyword: ast.keyword, function_name: str, arguments: list[Shape]) -> None:
        if keyword.arg == "key":
            self._apply_callback(keyword.value, arguments[0].get_child(ELEMENT))
            return
        value = self._infer_shape(keyword.value)
        if keyword.arg == "reverse":
            value.vote(bool=3)
        elif function_name == "timedelta":
            value.vote(int=3)
        elif keyword.arg in ("by", "on", "subset", "index", "columns", "values"):
            infer_method_result(arguments[0], "groupby", [value])

    def _apply_callback(self, callback: ast.expr, argument: Shape) -> Shape:
        match callback:
            case ast.Lambda(ast.arguments(args=[parameter, *_]), body):
                self._bind_target(ast.Name(parameter.arg), argument)
                return self._infer_shape(body)
            case ast.Call(ast.Name("itemgetter") | ast.Attribute(attr="itemgetter"), [_, *_] as indices):
                return next(iter([self._infer_subscript(argument, index) for index in indices]))
        self._scope["<argument>"] = argument
        if isinstance(callback, ast.Attribute) and getattr(callback.value, "id", None) == "str":
            return infer_method_result(argument, callback.attr, [])
        return self._infer_call(ast.Call(callback, [ast.Name("<argument>")]))

    def _is_module_or_class(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id not in self._scope and node.id not in ("self", "cls")


def get_parameters(function: Function) -> list[ast.arg]:
    """Return the parameters of `function` in call order, without `self`, `cls` and `**kwargs`."""
    arguments = function.args
    parameters = [*arguments.posonlyargs, *arguments.args, *filter(None, [arguments.vararg]), *arguments.kwonlyargs]
    return [parameter for parameter in parameters if parameter.arg not in ("self", "cls")]
