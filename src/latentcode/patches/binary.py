"""Decode git's binary patches: base85 lines of a deflated file, or of a delta against the old file."""

import base64
import io
import string
import zlib

from latentcode.patches.diff import PatchError

MAX_FILE_BYTES = 64 * 2**20
_LENGTH_CODES = string.ascii_uppercase + string.ascii_lowercase  # a line's first character: 1 to 52 bytes


def apply_binary_patch(old_data: bytes, lines: list[str]) -> bytes:
    """Return `old_data` after the binary patch `lines`. Raises `PatchError` if it is damaged or too large."""
    try:
        deflated = b"".join(base64.b85decode(line[1:])[: _LENGTH_CODES.index(line[0]) + 1] for line in lines[1:])
        data = (decompressor := zlib.decompressobj()).decompress(deflated, MAX_FILE_BYTES)
        if not decompressor.eof:
            raise ValueError("incomplete data")
        return _apply_delta(old_data, io.BytesIO(data)) if lines[0].startswith("delta") else data
    except ValueError, IndexError, zlib.error:
        raise PatchError(f"its binary data is damaged, mismatched or over {MAX_FILE_BYTES // 2**20} MiB") from None


def _apply_delta(old_data: bytes, delta: io.BytesIO) -> bytes:
    old_size, new_size, output = _read_varint(delta), _read_varint(delta), bytearray()
    while len(output) < min(new_size, MAX_FILE_BYTES):
        if (opcode := delta.read(1)[0]) & 0x80:  # copy; each low bit says that one byte of offset or size follows
            fields = bytes(delta.read(1)[0] if opcode >> bit & 1 else 0 for bit in range(7))
            offset, size = int.from_bytes(fields[:4], "little"), int.from_bytes(fields[4:], "little") or 0x10000
            output += old_data[offset : offset + size]
        else:
            output += delta.read(opcode)
    if (old_size, new_size) != (len(old_data), len(output)):
        raise ValueError("size mismatch")
    return bytes(output)


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        value |= ((byte := stream.read(1)[0]) & 0x7F) << shift
        if byte < 0x80:
            break
    return value
