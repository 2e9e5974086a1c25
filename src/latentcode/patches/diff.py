"""Parse git and plain unified diffs. Prose and code fences around them are skipped, and wrong line counts corrected."""

import codecs
import re
from dataclasses import dataclass, field

from latentcode.languages.code_blocks import strip_reasoning

REGULAR_MODE, EXECUTABLE_MODE, SYMLINK_MODE, SUBMODULE_MODE = 0o100644, 0o100755, 0o120000, 0o160000

_DIFF_START = re.compile(r"^( *)(?:diff --git |--- .*\n *\+\+\+ ).*", re.MULTILINE)
_HUNK_HEADER = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@ ?(.*)")
_QUOTED_PATH = r'"(?:[^"\\]|\\.)*"'
_EXTENDED_HEADER = re.compile(
    r"(old mode|new mode|deleted file mode|new file mode|rename from|rename to|copy from|copy to|index"
    r"|similarity index|dissimilarity index) (.*)"
)
_EPOCH_TIMESTAMP = re.compile(r"\t(?:1970-01-01|1969-12-31) ")  # how `diff -N` marks an absent file
_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")


class PatchError(Exception):
    """A patch is malformed or does not apply. The message is the reason shown to the user."""


@dataclass
class Hunk:
    """Consecutive diff lines, each with its marker (" ", "+" or "-") and its line ending, if it has one."""

    old_start: int | None  # numbered from 1; None if the header has no line numbers
    heading: str
    lines: list[str]


@dataclass
class FileDiff:
    """The change to one file. `old_path` is None for a new file, and `new_path` for a deleted one."""

    old_path: str | None
    new_path: str | None
    is_git: bool = False  # otherwise, the paths may still have a prefix, such as "orig/"
    is_copy: bool = False
    mode: int | None = None
    hunks: list[Hunk] = field(default_factory=list)
    binary_lines: list[str] | None = None  # empty if the diff says only that the files differ
    old_object_id: str = ""  # abbreviated

    @property
    def path(self) -> str:
        """The path after the change or, for a deleted file, before it."""
        return self.new_path or self.old_path or ""


def split_lines(text: str) -> list[str]:
    """Return the lines of `text` with their endings. As in git, only LF ends a line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def parse_diff(text: str) -> list[FileDiff]:
    """Return the file changes in `text`, a diff or a reply that contains one. Raises `PatchError` if it has none."""
    lines, index, diffs = _extract_diff_lines(text), 0, list[FileDiff]()
    while index < len(lines):
        if lines[index].startswith("diff --git "):
            diff, index = _parse_git_header(lines, index)
            diffs.append(diff)
        elif _is_file_header(lines, index):
            old_path, new_path = (_parse_path(line[4:]) for line in lines[index : index + 2])
            if (old_path or "a/").startswith("a/") and (new_path or "b/").startswith("b/"):
                old_path, new_path = old_path and old_path[2:], new_path and new_path[2:]
            diffs.append(FileDiff(old_path, new_path))
            index += 2
        elif lines[index].startswith("@@") and diffs:
            hunk, index = _parse_hunk(lines, index)
            diffs[-1].hunks.append(hunk)
        else:
            index += 1
    if not (diffs := [diff for diff in diffs if diff.path and (diff.is_git or diff.hunks)]):
        raise PatchError("it contains no unified diff")
    return diffs


def _extract_diff_lines(text: str) -> list[str]:
    text = text.removeprefix("\ufeff")
    if text.startswith("\x1b["):
        text = _COLOR_CODE.sub("", text)
    # Only reasoning before the diff is removed: the changed lines may contain the same tags.
    if (start := _DIFF_START.search(text)) and "<think>" in text[: start.start()]:
        start = _DIFF_START.search(text := strip_reasoning(text))
    if not start:
        return []
    if start[0].endswith("\r"):  # the patch file has CRLF endings, which says nothing about the patched files
        text = text.replace("\r\n", "\n")
    return [line.removeprefix(start[1]) for line in text.removesuffix("\n").split("\n")]


def _is_file_header(lines: list[str], index: int) -> bool:
    return [line[:4] for line in lines[index : index + 2]] == ["--- ", "+++ "]


def _parse_path(text: str) -> str | None:
    if quoted := re.match(_QUOTED_PATH, text):
        try:
            path = codecs.escape_decode(quoted[0][1:-1].encode(errors="surrogateescape"))[0]
        except ValueError:
            raise PatchError(f"the path {quoted[0]} has an invalid escape sequence") from None
        return path.decode(errors="surrogateescape")
    name = re.split(r"\t| +\d{4}-\d\d-\d\d \d\d:", text)[0].rstrip()
    return None if name == "/dev/null" or _EPOCH_TIMESTAMP.search(text) else name.removeprefix("./")


def _parse_git_header(lines: list[str], index: int) -> tuple[FileDiff, int]:
    names = lines[index].removeprefix("diff --git ").rstrip()
    # Unquoted paths may contain spaces. Without a rename they are equal, so the separator is in the middle.
    middle = len(names) // 2 if names[len(names) // 2 :].startswith(" ") else names.rfind(" ")
    has_prefixes = names[:middle] != names[middle + 1 :]
    old_path, new_path = _parse_path(names[:middle]), _parse_path(names[middle + 1 :])
    headers, index = dict[str, str](), index + 1
    while index < len(lines) and (header := _EXTENDED_HEADER.match(lines[index])):
        headers[header[1]], index = header[2].strip(), index + 1
    if _is_file_header(lines, index):
        old_path, new_path = (_parse_path(line[4:]) for line in lines[index : index + 2])
        index += 2
    if has_prefixes:
        old_path, new_path = (path and re.sub(r"^[^/]+/", "", path) for path in (old_path, new_path))
    for operation in ("rename", "copy"):
        if f"{operation} from" in headers and f"{operation} to" in headers:
            old_path, new_path = _parse_path(headers[f"{operation} from"]), _parse_path(headers[f"{operation} to"])
    diff = FileDiff(
        None if "new file mode" in headers else old_path,
        None if "deleted file mode" in headers else new_path,
        is_git=True,
        is_copy="copy from" in headers,
        old_object_id=headers.get("index", "").partition("..")[0],
    )
    mode = headers.get("new file mode") or headers.get("new mode") or headers.get("index", "").partition(" ")[2]
    if re.fullmatch(r"[0-7]{6}", mode) and ("index" not in headers or len(headers) > 1 or mode == "160000"):
        diff.mode = int(mode, 8)
    if index < len(lines) and lines[index].startswith(("GIT binary patch", "Binary files ")):
        diff.binary_lines, has_data, index = [], lines[index].startswith("GIT"), index + 1
        while has_data and index < len(lines) and lines[index]:
            diff.binary_lines.append(lines[index])
            index += 1
    return diff, index


def _parse_hunk(lines: list[str], index: int) -> tuple[Hunk, int]:
    header, start = _HUNK_HEADER.match(lines[index]), index + 1
    stop = header and _find_counted_end(lines, start, int(header[2] or 1), int(header[3] or 1))
    if not stop:
        stop = start
        while stop < len(lines) and lines[stop][:1] in " +-\\" and not _is_file_header(lines, stop):
            stop += 1
        while stop > start and not lines[stop - 1]:
            stop -= 1
    body: list[str] = []
    for line in lines[start:stop]:
        if not line.startswith("\\"):
            body.append(f"{line or ' '}\n")  # editors strip the marker of an empty context line
        elif body:  # "\ No newline at end of file"
            body[-1] = body[-1].removesuffix("\n")
    return Hunk(int(header[1]) if header else None, header[4] if header else "", body), stop


def _find_counted_end(lines: list[str], index: int, old_count: int, new_count: int) -> int | None:
    """Return the index after the hunk body that starts at `index`, or None if the header's counts are wrong."""
    while index < len(lines) and (old_count > 0 or new_count > 0 or lines[index].startswith("\\")):
        if (marker := lines[index][:1] or " ") not in " +-\\":
            return None
        old_count, new_count, index = old_count - (marker in " -"), new_count - (marker in " +"), index + 1
    following = next((position for position in range(index, len(lines)) if lines[position]), None)
    if following is not None and lines[following][0] in " +-" and not _is_file_header(lines, following):
        is_signature = lines[following].rstrip() in ("--", "---")
        is_list_item = following > index and re.match(r"- \S", lines[following])
        if not (is_signature or is_list_item):
            return None
    return None if old_count or new_count else index
