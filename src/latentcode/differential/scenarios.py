"""Generated inputs. A scenario is a sequence of calls with argument values, which can be mutated and shrunk."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

from latentcode.differential.interface import Interface, Operation, Parameter
from latentcode.differential.mutation import mutate_value, shrink_value
from latentcode.differential.sampling import ValueSampler
from latentcode.differential.steps import Input, Step, make_input
from latentcode.differential.values import evaluate_literal, render_value
from latentcode.languages.python.syntax import parse_source

_RANGE_NAMES = re.compile(r"\w*(start|begin|low?|min|first|left)\w* \w*(end|stop|hi|high|max|last|right)\w*")
_MAX_METHOD_CALLS = 20


@dataclass(frozen=True)
class Call:
    operation: Operation
    arguments: dict[Parameter, Any]  # an optional parameter may be absent

    def render_step(self) -> Step:
        """Return the step that makes this call."""
        parts, is_contiguous = [], True
        for parameter in self.operation.parameters:
            if parameter not in self.arguments:
                is_contiguous = False
                continue
            source = render_value(self.arguments[parameter])
            if parameter.style == "variadic":
                parts += [source[1:-1]] if source.startswith("[") and source != "[]" else []
            elif parameter.style == "keywords":
                parts += [f"**{source}"] if source.startswith("{") and source != "{}" else []
            else:
                is_positional = is_contiguous and parameter.style == "positional"
                parts.append(source if is_positional else f"{parameter.name}={source}")
        template, arguments = self.operation.template, ", ".join(parts)
        source = template.format(*parts, "None", "None", arguments=arguments)
        if template.endswith("({arguments})"):  # the usual case needs no parsing
            target, _, function = template.removesuffix("({arguments})").rpartition(" = ")
            return Step(source, "call", function, arguments, target)
        return next(iter(make_input(source)), Step("pass", "exec", "pass"))


type Scenario = tuple[Call, ...]


def render_steps(scenario: Scenario) -> Input:
    """Return the input that runs `scenario`."""
    return tuple(call.render_step() for call in scenario)


def read_example_scenario(steps: Input, interface: Interface) -> Scenario:
    """Return the calls of `interface` with literal arguments in `steps`, and record those as their shapes' examples."""
    operations = {
        operation.template.removesuffix("({arguments})").rpartition(" ")[2].rpartition(".")[2]: operation
        for operation in (*interface.methods, *interface.setup[:1])
    }
    variables: dict[str, Any] = {}
    calls = []
    for statement in (node for step in steps for node in (parse_source(step.source) or ast.Module([])).body):
        with suppress(ValueError):
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    variables[name] = evaluate_literal(value, variables)
        for node in reversed([node for node in ast.walk(statement) if isinstance(node, ast.Call)]):
            if operation := operations.get(getattr(node.func, "id", None) or getattr(node.func, "attr", "")):
                calls.append(Call(operation, _read_arguments(node, operation, variables)))
    calls = [
        call
        for call in calls
        if all(item in call.arguments or not item.is_required for item in call.operation.parameters)
    ]
    is_complete = [
        call.operation for call in calls[: len(interface.setup)]
    ] == interface.setup and not interface.teardown
    return tuple(calls if interface.methods else calls[:1]) if is_complete else ()


def _read_arguments(node: ast.Call, operation: Operation, variables: dict[str, Any]) -> dict[Parameter, Any]:
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    arguments = {}
    for index, parameter in enumerate(operation.parameters):
        if parameter.style == "variadic":
            source: ast.expr | None = ast.List(node.args[index:])
        else:
            source = keywords.get(parameter.name) or next(iter(node.args[index:]), None)
        with suppress(ValueError):
            arguments[parameter] = evaluate_literal(source, variables)
            parameter.shape.add_example(arguments[parameter])
    return arguments


def sample_scenario(interface: Interface, sampler: ValueSampler) -> Scenario:
    """Return a random scenario for `interface`."""
    rng = sampler.rng
    sampler.start_input()
    operations = list(interface.setup)
    if interface.methods:
        weights = [0.6 if method.returns_value else rng.choice([1, 2, 4]) for method in interface.methods]
        operations += rng.choices(interface.methods, weights, k=rng.randint(2, 10))
    if interface.teardown:
        operations.append(rng.choice(interface.teardown))
    elif not interface.methods and rng.random() < 0.06:  # a second call shows state that leaks between calls
        operations += interface.setup
    calls: list[Call] = []
    for operation in operations:
        earlier = [call for call in calls if call.operation is operation]
        calls.append(
            _repeat_call(rng.choice(earlier)) if earlier and rng.random() < 0.2 else _sample_call(operation, sampler)
        )
    if not interface.teardown:
        calls += _make_state_queries(calls, interface)
    if any(parameter.shape.votes["clock"] for parameter in interface.parameters):
        for _ in range(len(calls) // 2):
            pause = Operation(f"advance_clock({rng.choice([1, 1, 2, 3, 5, 10, 60])})")
            calls.insert(rng.randint(len(interface.setup), len(calls)), Call(pause, {}))
    return tuple(calls)


def mutate_scenario(scenario: Scenario, interface: Interface, sampler: ValueSampler) -> Scenario:
    """Return `scenario` with one argument changed, or with one method call added or removed."""
    rng, calls = sampler.rng, list(scenario)
    sampler.start_input()
    first, last = len(interface.setup), len(calls) - bool(interface.teardown)
    if interface.methods and last - first < _MAX_METHOD_CALLS and rng.random() < 0.5:
        added = _sample_call(rng.choice(interface.methods), sampler)
        calls.insert(rng.randint(first, last), rng.choice([added, *calls[first:last][-1:], *calls[first:last][:1]]))
    elif indices := [index for index, call in enumerate(calls) if call.operation.parameters]:
        call = calls[index := rng.choice(indices)]
        parameter = rng.choice(call.operation.parameters)
        if parameter in call.arguments:
            value = mutate_value(sampler, parameter.shape, call.arguments[parameter])
        else:
            value = sampler.sample_value(parameter.shape)
        calls[index] = replace(call, arguments=call.arguments | {parameter: value})
    return tuple(calls)


def shrink_scenario(scenario: Scenario, interface: Interface) -> Iterator[Scenario]:
    """Yield scenarios with one call fewer than `scenario`, or with one smaller argument."""
    for index in range(len(interface.setup), len(scenario) - bool(interface.teardown)):
        yield scenario[:index] + scenario[index + 1 :]
    for index, call in enumerate(scenario):
        for parameter, value in call.arguments.items():
            for smaller in islice(shrink_value(value), 8):
                changed = replace(call, arguments=call.arguments | {parameter: smaller})
                yield (*scenario[:index], changed, *scenario[index + 1 :])


def find_range_parameters(call: Call) -> Iterator[tuple[Parameter, Parameter]]:
    """Yield the adjacent parameters of `call` that are the ends of a range, with comparable values."""
    for low, high in pairwise(call.arguments):
        values = call.arguments[low], call.arguments[high]
        is_comparable = type(values[0]) is type(values[1]) and hasattr(values[0], "__sub__")
        is_comparable = is_comparable and not isinstance(values[0], complex)
        has_same_awareness = bool(getattr(values[0], "tzinfo", None)) == bool(getattr(values[1], "tzinfo", None))
        if is_comparable and has_same_awareness and _RANGE_NAMES.fullmatch(f"{low.name} {high.name}"):
            yield low, high


def _repeat_call(call: Call) -> Call:
    """The same call, with any keyword arguments in the opposite order."""
    keywords = {
        key: dict(reversed(value.items()))
        for key, value in call.arguments.items()
        if key.style == "keywords" and isinstance(value, dict)
    }
    return replace(call, arguments=call.arguments | keywords)


def _make_state_queries(calls: list[Call], interface: Interface) -> Iterator[Call]:
    """Yield calls that show an instance's final state: each query, and each lookup of the keys that were used."""
    for method in interface.methods:
        required = [parameter for parameter in method.parameters if parameter.is_required]
        if method.returns_value and not required:
            yield Call(method, {})
        elif method.returns_value and len(required) == 1 and len(interface.methods) > 1:
            used = (value for call in calls for key, value in call.arguments.items() if key.name == required[0].name)
            yield from (
                Call(method, {required[0]: value})
                for value in list({repr(value): value for value in used}.values())[:4]
            )


def _sample_call(operation: Operation, sampler: ValueSampler) -> Call:
    arguments = {
        parameter: sampler.sample_value(parameter.shape)
        for parameter in operation.parameters
        if parameter.is_required or sampler.rng.random() < (0.95 if parameter.shape.votes["clock"] else 0.6)
    }
    call = Call(operation, arguments)
    for low, high in find_range_parameters(call):
        if arguments[low] > arguments[high] and sampler.rng.random() < 0.85:
            arguments[low], arguments[high] = arguments[high], arguments[low]
    return call
