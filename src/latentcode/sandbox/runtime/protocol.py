"""Frames from the executor to the verifier: a kind, the CPU seconds used, and a payload."""

import hashlib
import marshal
import pickle
import struct
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

VALUE, EVENT, END = range(3)
MAX_FAILURES = 100
_HEADER = struct.Struct("<BfI")
_MARSHAL_VERSION = 2  # marshal's last format with no back-references, so equal values give equal bytes
_SCALARS = (bool, int, float, complex, str, bytes)
_OPAQUE = "<object>"
DIGEST_PREFIX = b"#"  # starts no marshalled value
_LARGE_BYTES, _CHUNK_ITEMS = 2**16, 2048


def pack_frame(kind: int, payload: bytes, cpu_seconds: float = 0) -> bytes:
    """Return one frame. `kind` is `VALUE`, `EVENT` or `END`."""
    return _HEADER.pack(kind, cpu_seconds, len(payload)) + payload


def read_frames(stream: BinaryIO) -> Iterator[tuple[int, float, bytes]]:
    """Yield (kind, CPU seconds, payload) for each complete frame in `stream`."""
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        kind, cpu_seconds, size = _HEADER.unpack(header)
        if len(payload := stream.read(size)) < size:
            return
        yield kind, cpu_seconds, payload


def encode_value(value: Any) -> bytes:
    """Marshal `value` as built-in types only, so that no `__eq__` of the program takes part in a comparison."""
    try:
        # marshal would write any buffer, numpy's numbers included, as bytes
        return marshal.dumps(_to_builtin(value) if "numpy" in sys.modules else value, _MARSHAL_VERSION)
    except ValueError:
        return marshal.dumps(_to_builtin(value), _MARSHAL_VERSION)


def encode_or_digest(value: Any) -> bytes:
    """Encode `value`, or its digest if it is large: one MBPP+ task's outputs exceed a gigabyte."""
    if type(value) is list and len(value) > _CHUNK_ITEMS:
        digest = hashlib.sha256(b"list")
        for start in range(0, len(value), _CHUNK_ITEMS):
            digest.update(_serialize_for_digest(value[start : start + _CHUNK_ITEMS]))
        return DIGEST_PREFIX + digest.digest()
    encoded = encode_value(value)
    return encoded if len(encoded) <= _LARGE_BYTES else DIGEST_PREFIX + hashlib.sha256(encoded).digest()


def encode_as_text(value: Any) -> bytes:
    """Return the `repr` of `value` for the host, which must not unmarshal. Empty if it is large or not built-in."""
    text = repr(_to_builtin(value))
    return text.encode() if len(text) <= _LARGE_BYTES and repr(_OPAQUE) not in text else b""


ENCODERS = {"whole": encode_value, "digests": encode_or_digest, "text": encode_as_text}  # by `job["encoding"]`


def _serialize_for_digest(items: list[Any]) -> bytes:
    """The result is only hashed, never loaded. On repeated items, pickle is four times as fast as marshal."""
    try:
        return pickle.dumps(items, 4)
    except Exception:
        return encode_value(items)


def _to_builtin(value: Any) -> Any:
    value_type = type(value)
    if value is None or value_type in _SCALARS:
        return value
    if value_type.__module__ == "numpy" and hasattr(value, "tolist"):
        return _to_builtin(value.tolist()) if value.size == 1 or not value.ndim else (_OPAQUE, "ndarray")
    if value_type.__module__ in ("fractions", "decimal") and float(value) == value:
        return int(value) if int(value) == value else float(value)
    for scalar, convert in ((int, int.__int__), (float, float.__float__), (str, str.__str__)):
        if isinstance(value, scalar):
            return convert(value)  # type: ignore[arg-type]
    if isinstance(value, dict):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    for container in (list, tuple, set, frozenset):
        if isinstance(value, container):
            return container(map(_to_builtin, value))
    if value_type in (type({}.keys()), type({}.items())):  # these equal sets
        return set(map(_to_builtin, value))
    return (_OPAQUE, value_type.__name__)
