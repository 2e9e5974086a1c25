"""The effect on shapes of calls to built-ins, the standard library and pandas."""

from latentcode.differential import usage_rules as rules
from latentcode.differential.shapes import CONTENT, CSV, ELEMENT, FIELD, JSON, KEY, LENGTH, PART, POSITION, VALUE, Shape

_COLUMN_METHODS = {"groupby", "sort_values", "drop_duplicates", "set_index", "duplicated", "nlargest", "nsmallest"}


def infer_function_result(name: str, arguments: list[Shape], is_regex: bool = False) -> Shape:
    """Apply a call of the library function `name` to `arguments`, and return the shape of its result."""
    if name in ("timedelta", "date", "datetime"):
        for argument in arguments:
            argument.vote(int=3)
        return Shape().vote(**{name: 10})
    if not arguments:
        return Shape().vote(dict=3 * (name in ("dict", "defaultdict", "OrderedDict", "Counter")))
    first = arguments[0]
    if is_regex:
        pattern = Shape(patterns=_get_strings(first))
        return pattern if name == "compile" else infer_method_result(pattern, name, arguments[1:])
    for argument in arguments if name in ("range", "zip", "gcd", "divmod") else [first]:
        argument.vote(**rules.VOTES_BY_FUNCTION.get(name, {}))
    match name:
        case "len":
            return first.vote(**rules.SEQUENCE).get_child(LENGTH).vote(int=2)
        case "range":
            return Shape(children={ELEMENT: Shape(peers=arguments).vote(int=4)})
        case "enumerate":
            return _make_rows([Shape().vote(int=4), first.get_child(ELEMENT)])
        case "zip" | "zip_longest":
            for other in arguments[1:]:
                first.get_child(LENGTH).link(other.get_child(LENGTH))
            return _make_rows([argument.get_child(ELEMENT) for argument in arguments])
        case "pairwise" | "combinations" | "permutations":
            return _make_rows([first.vote(list=1).get_child(ELEMENT)] * 2)
        case "sum" | "mean" | "median" | "prod" | "fsum" | "accumulate":
            return first.vote(list=2).get_child(ELEMENT).vote(**rules.NUMBER)
        case "min" | "max" | "next" if len(arguments) == 1 or name == "next":
            return first.vote(list=1).get_child(ELEMENT)
        case "min" | "max":
            first.link(arguments[1])
            return first
        case "int" | "float":
            first.fragments.append("1" if name == "int" else "1.5")
            return first
        case "strptime" if len(arguments) > 1:
            first.vote(str=6).time_formats += _get_strings(arguments[1])
        case "fromisoformat":
            first.vote(str=6).time_formats += ["%Y-%m-%d"]
        case "open":
            return first.get_child(CONTENT).vote(str=20)
        case "load" | "loads":
            return first.vote(str=4).get_child(JSON)
        case "DictReader" | "reader":
            return first.get_child(CSV).vote(list=10)
        case "read_csv":
            return first.get_child(CONTENT).vote(str=20).get_child(CSV).vote(list=10).get_child(ELEMENT)
        case "StringIO":
            return first.vote(str=6)
        case "defaultdict" | "Counter":
            return Shape(children={KEY: first.get_child(ELEMENT)}).vote(dict=3)
    return first if name in rules.TYPE_PRESERVING_FUNCTIONS else Shape()


def infer_method_result(receiver: Shape, name: str, arguments: list[Shape]) -> Shape:
    """Apply a call of the method `name` to `receiver` and `arguments`, and return the shape of its result."""
    first = arguments[0] if arguments else Shape()
    strings = _get_strings(first)
    if name in rules.REGEX_FUNCTIONS and receiver.patterns and not receiver.votes and arguments:
        subject = arguments[-1] if name.startswith("sub") else first
        (subject.vote(str=4)).patterns += receiver.patterns
        return Shape()
    receiver.vote(**rules.VOTES_BY_ATTRIBUTE.get(name, {}))
    if name in rules.FRAGMENT_METHODS:
        receiver.fragments += strings
        first.link(receiver.get_child(ELEMENT) if name in ("count", "index") else receiver)
    if name in rules.CHARACTER_TESTS:
        receiver.vote(character=1)
    if name in _COLUMN_METHODS:
        for column in (text for argument in arguments for text in _get_strings(argument)):
            receiver.get_child((FIELD, column))
        receiver.get_child(KEY).link(first)
    match name:
        case "split" | "rsplit" | "splitlines" | "partition" | "rpartition" | "readlines":
            separator = "\n" if name.endswith("lines") else strings[0] if strings and strings[0] else " "
            parts = receiver.get_child((PART, separator))
            return Shape() if name.endswith("partition") else parts
        case "get" | "pop" | "setdefault" if strings and not first.names:
            item = receiver.vote(record=4).get_child((FIELD, strings[0]))
            item.is_optional = True
            for default in arguments[1:]:
                item.link(default)
            return item
        case "get" | "setdefault":
            receiver.vote(dict=3).get_child(KEY).link(first)
            for default in arguments[1:]:
                receiver.get_child(VALUE).link(default)
            return receiver.get_child(VALUE)
        case "items":
            return _make_rows([receiver.get_child(KEY), receiver.get_child(VALUE)])
        case "keys" | "values":
            return Shape(children={ELEMENT: receiver.get_child(KEY if name == "keys" else VALUE)})
        case "append" | "add" | "appendleft" | "remove":
            receiver.get_child(ELEMENT).link(first)
        case "pop" | "popleft":
            return receiver.get_child(ELEMENT)
        case "join":
            first.vote(list=1).get_child(ELEMENT).vote(str=3)
        case "isin" | "eq" | "ne" | "between":
            receiver.link(first.get_child(ELEMENT) if name == "isin" else first)
        case "sum" | "mean" | "median" | "cumsum":
            return receiver.vote(**rules.NUMBER)
        case "read_text" | "open":
            return receiver.vote(file=8).get_child(CONTENT).vote(str=20)
        case "read":
            return receiver
    return receiver if name in rules.TYPE_PRESERVING_METHODS else Shape()


def _make_rows(columns: list[Shape]) -> Shape:
    return Shape(children={ELEMENT: Shape(children={(POSITION, index): item for index, item in enumerate(columns)})})


def _get_strings(shape: Shape) -> list[str]:
    """Return the string constants that `shape` is, or that it holds as elements."""
    constants = shape.constants + (shape.children[ELEMENT].constants if ELEMENT in shape.children else [])
    return [constant for constant in constants if isinstance(constant, str)]
