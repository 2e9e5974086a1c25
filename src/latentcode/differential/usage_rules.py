"""What an attribute, a function or a type's name implies about the value that it is applied to."""

type Votes = dict[str, float]


def _expand_names(table: dict[str, Votes]) -> dict[str, Votes]:
    return {name: votes for names, votes in table.items() for name in names.split()}


SEQUENCE: Votes = {"list": 0.6, "str": 0.3}
NUMBER: Votes = {"int": 1, "float": 0.5}
CHARACTER_TESTS = {"isdigit", "isalpha", "isalnum", "isupper", "islower", "isspace"}
FRAGMENT_METHODS = {"startswith", "endswith", "strip", "lstrip", "rstrip", "replace", "find", "rfind", "count", "index"}
FRAGMENT_METHODS |= {"removeprefix", "removesuffix", "contains"}
REGEX_FUNCTIONS = {"match", "fullmatch", "search", "findall", "finditer", "sub", "subn", "split"}

VOTES_BY_ATTRIBUTE = _expand_names(
    {
        """lower upper casefold strip lstrip rstrip split rsplit splitlines startswith endswith partition rpartition
        title capitalize swapcase find rfind encode zfill ljust rjust center translate removeprefix removesuffix
        expandtabs isdigit isalpha isalnum isupper islower isspace isdecimal isnumeric isascii str""": {"str": 3},
        "replace": {"str": 1.5, "datetime": 0.5, "date": 0.4},
        "append extend insert sort reverse": {"list": 3},
        "index count": {"list": 1, "str": 0.7},
        "remove pop": {"list": 1, "dict": 0.7},
        "items keys values setdefault popitem update": {"dict": 3},
        "add discard union intersection difference issubset issuperset": {"set": 3},
        "year month day weekday isoweekday isocalendar toordinal strftime isoformat": {"date": 3, "datetime": 0.5},
        "hour minute second microsecond": {"datetime": 5, "time": 1},
        "tzinfo astimezone timestamp utcoffset date time dt": {"datetime": 8},
        "days seconds total_seconds": {"timedelta": 4},
        "quantize to_integral_value scaleb as_tuple": {"decimal": 4},
        "bit_length bit_count to_bytes": {"int": 4},
        "decode hex": {"bytes": 3},
        "read_text read_bytes write_text write_bytes with_suffix with_name suffix stem is_file": {"file": 4, "path": 1},
        "iterdir glob rglob": {"directory": 10, "path": 1},
        "get_nowait put_nowait task_done qsize": {"queue": 20},
        "__anext__ __aiter__ aclose": {"async_iterator": 10},
        "read readline readlines write": {"stream": 4},
        """groupby loc iloc columns assign merge sort_values drop_duplicates dropna fillna pivot pivot_table melt
        set_index reset_index iterrows itertuples duplicated nlargest nsmallest query drop rename
        select_dtypes""": {"frame": 12},
        "isna notna isnull notnull ffill bfill rolling shift diff cumsum quantile clip value_counts": {"series": 4},
    }
)
# These return a value of the receiver's type, so what is done with the result also describes the receiver.
TYPE_PRESERVING_METHODS = set(
    """lower upper casefold strip lstrip rstrip replace title capitalize removeprefix removesuffix copy quantize
    astimezone resolve expanduser assign sort_values drop_duplicates dropna fillna set_index reset_index groupby loc
    query drop head tail astype str dt merge rename""".split()  # noqa: SIM905
)
VOTES_BY_FUNCTION = _expand_names(
    {
        "range bin hex oct chr divmod gcd lcm isqrt factorial comb": {"int": 2},
        "abs sqrt floor ceil log pow exp": NUMBER,
        "round isclose": {"float": 1.5, "int": 0.5},
        "ord urlparse urlsplit parse_qs parse_qsl quote unquote normalize dedent wrap fill": {"str": 3},
        "sorted reversed list tuple set frozenset enumerate Counter deque iter zip islice groupby": SEQUENCE,
        "heapify heappush heappop bisect bisect_left bisect_right insort": {"list": 3},
        "dict": {"dict": 1},
        "open read_csv getsize isfile exists copy2 copyfile": {"file": 12},
        "listdir walk scandir makedirs rmtree": {"directory": 30},
        "Path": {"file": 2, "directory": 1},
        "Decimal": {"str": 0.3, "int": 0.3, "float": 0.3, "decimal": 0.3},
        "to_datetime": {"date": 4},
        "anext aiter": {"async_iterator": 10},
        "create_task ensure_future gather wait_for shield": {"coroutine": 8},
        "wraps": {"callable": 4},
    }
)
TYPE_PRESERVING_FUNCTIONS = set(
    """sorted reversed list tuple set frozenset deque iter islice dict OrderedDict copy deepcopy abs round Path Decimal
    Fraction str to_datetime""".split()  # noqa: SIM905
)
KIND_BY_TYPE_NAME = {
    name: kind
    for kind, names in {
        "int": "int",
        "float": "float Number Real",
        "str": "str",
        "bool": "bool",
        "bytes": "bytes bytearray",
        "list": "list List Sequence MutableSequence Iterable Iterator Collection deque",
        "tuple": "tuple Tuple",
        "set": "set Set frozenset",
        "dict": "dict Dict Mapping MutableMapping",
        "date": "date",
        "datetime": "datetime",
        "time": "time",
        "timedelta": "timedelta",
        "decimal": "Decimal",
        "file": "Path PathLike",
        "callable": "Callable",
        "frame": "DataFrame",
        "series": "Series",
        "none": "None",
    }.items()
    for name in names.split()
}
