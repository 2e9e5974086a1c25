"""Compare a returned value with the expected one, by each official harness's rules."""

import marshal
import math
from typing import Any


class Comparator:
    """`rules` holds `harness`, `function`, `atol`, `plus_start_index`, and `inputs` if the function needs them."""

    FUNCTIONS_NEEDING_INPUTS = ("find_zero", "surface_Area", "digit_distance_nums")

    def __init__(self, rules: dict[str, Any]) -> None:
        self._harness, self._function, self._atol = rules["harness"], rules["function"], rules["atol"]
        self._inputs, self._plus_start_index = rules["inputs"], rules["plus_start_index"]
        self._previous_payloads: list[bytes] = []

    def is_match(self, index: int, payload: bytes, expected_payload: bytes) -> bool:
        """Return whether the encoded result of input `index` counts as the expected one. Call it in input order."""
        if index == self._plus_start_index:
            self._previous_payloads.clear()
        # Only a float, or a list or tuple, can switch the tolerance on; the rest need not be kept.
        if expected_payload[:1] in b"g[(" and not self._atol:
            self._previous_payloads.append(expected_payload)
        if payload == expected_payload:
            return True
        try:
            return self._is_equivalent(index, marshal.loads(payload), marshal.loads(expected_payload))
        except (TypeError, ValueError, OverflowError, EOFError):  # a digest is no value, and ends here too
            return False

    def _is_equivalent(self, index: int, value: Any, expected: Any) -> bool:
        if self._harness == "livecodebench":
            return bool((list(value) if isinstance(value, tuple) else value) == expected)
        if self._function == "find_zero" and self._harness == "humaneval+":
            coefficients = self._inputs[index][0]
            return abs(sum(c * math.pow(value, power) for power, c in enumerate(coefficients))) <= self._atol
        if value == expected or (self._harness == "mbpp+" and self._matches_alternative(index, value)):
            return True
        # EvalPlus keeps a tolerance on for the rest of an input set once any expected value has been a float.
        previous_values = map(marshal.loads, reversed(self._previous_payloads))
        atol = self._atol or (1e-6 if any(map(_has_only_floats, previous_values)) else 0)
        return bool(atol) and type(value) is type(expected) and _is_close(value, expected, atol)

    def _matches_alternative(self, index: int, value: Any) -> bool:
        """Four MBPP tasks can be read in two ways, and EvalPlus accepts both."""
        if self._function == "surface_Area":
            edge, height = self._inputs[index]
            return abs(value - round(edge**2 + 2 * edge * math.sqrt((edge / 2) ** 2 + height**2))) <= self._atol
        if self._function == "digit_distance_nums":
            width = max(len(str(number)) for number in self._inputs[index])
            first, second = (str(number).zfill(width) for number in self._inputs[index])
            return bool(value == sum(abs(int(a) - int(b)) for a, b in zip(first, second, strict=False)))
        return self._function == "are_equivalent" or (self._function == "sum_div" and value == 0)


def _has_only_floats(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return bool(items) and all(isinstance(item, float) for item in items)


def _is_close(value: Any, expected: Any, atol: float) -> bool:
    if isinstance(expected, (list, tuple)):
        return len(value) == len(expected) and all(_is_close(a, b, atol) for a, b in zip(value, expected, strict=False))
    return bool(value == expected or abs(value - expected) <= atol + 1e-7 * abs(expected) < math.inf)
