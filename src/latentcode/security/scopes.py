"""Variable state at one program point, and the fork and join of branches."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

from latentcode.security.lattice import join_values
from latentcode.security.taint_values import CLEAN, Taint, TaintValue


@dataclass
class State:
    """The variables and the cleared taint on one control-flow path."""

    variables: dict[str, TaintValue] = field(default_factory=dict)  # "name", or "name.attribute"
    cleared: Taint = CLEAN  # excluded by the guards on this path
    is_reachable: bool = True

    def fork_branch(self, cleared: Taint = CLEAN) -> State:
        """Return a copy of this state in which `cleared` is also cleared."""
        return State(dict(self.variables), self.cleared | cleared, self.is_reachable)


@dataclass
class Scope:
    """The analysis of one module, class or function body."""

    state: State
    parent: Scope | None = None
    function: ast.AST | None = None
    nonlocal_names: set[str] = field(default_factory=set)  # declared global or nonlocal
    returns: list[tuple[TaintValue, Taint, int]] = field(default_factory=list)  # (value, cleared taint, line)
    continues: list[State] = field(default_factory=list)
    breaks: list[State] = field(default_factory=list)

    def find_defining_scope(self, name: str) -> Scope | None:
        """Return the innermost scope that defines `name`, or None."""
        scope: Scope | None = self
        while scope and name not in scope.state.variables:
            scope = scope.parent
        return scope


def join_states(states: Iterable[State]) -> State:
    """Return the state after the branches `states`. A guard holds only if it holds in every reachable branch."""
    states = list(states)
    reachable = [state for state in states if state.is_reachable]
    if len(reachable) < 2:
        return (reachable or states)[0]
    cleared = frozenset.intersection(*(state.cleared for state in reachable))
    variables: dict[str, TaintValue] = {}
    for state in reachable:
        guards = state.cleared - cleared
        for name, value in state.variables.items():
            if guards and isinstance(value.constant, bool):  # a Boolean variable carries the guards of its branch
                value = value._replace(if_true=guards, if_false=guards)
            elif guards:
                value = value.apply_guards(guards)
            previous = variables.get(name, value)
            variables[name] = value if previous is value else join_values(previous, value)
    return State(variables, cleared)
