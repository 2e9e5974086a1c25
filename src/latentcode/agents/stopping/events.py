"""Recognize what a step did, such as an edit or a failed test, from its commands and output alone."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic_core import from_json

from latentcode.agents.stopping.turns import Turn, clip_text

EVENTS = (
    "no_action", "repeated_command", "error", "repeated_error", "read", "scratch_write", "edit", "revert",
    "test_passed", "test_failed", "uncertainty", "completion",
)  # fmt: skip
_MAX_SCANNED_LENGTH = 3000  # characters of a reply, a step's commands or an output

_TOOL_CALL = re.compile(r"([\w.-]+) (\{.*\})", re.DOTALL)
_PATH = re.compile(
    r"(?<![\w./-])[\w./-]+\.(?:pyx?|pyi|[cm]?[jt]sx?|go|rs|java|kt|rb|php|cs|swift|scala|[ch](?:pp)?|cc|sh|"
    r"html|css|toml|cfg|ya?ml|rst|md)\b"
)
_REDIRECTION = re.compile(r"(?:>|\btee (?:-a )?|\bcreate |^write(?:_file)? ) *([\w./-]+)", re.IGNORECASE)
_EDIT_COMMAND = re.compile(
    r"\b(?:sed|perl) +(?:-\w+ +)?-\w*i|\bpatch +[-<]|\bgit apply|\bapply_patch|\b(?:str_replace|insert) |"
    r"^(?:multi)?edit(?:_file)? ",
    re.IGNORECASE,
)
_WRITE_CALL = re.compile(r"""\bopen\([^\n]{0,200}['"][wa]\+?['"]|\.write_text\(|writeFileSync\(""")
_REVERT = re.compile(r"\bgit (?:checkout|restore|reset --hard|stash|revert)|\bundo_edit|\b(?:cp|mv) \S+\.(?:bak|orig)")
_READ = re.compile(r"\b(?:cat|nl|head|tail|sed -n|grep|rg|find|ls|view|open|read(?:_file)?)\b", re.IGNORECASE)
_TEST = re.compile(
    r"\b(?:pytest|runtests|unittest|tox|jest|vitest|rspec)\b|\bbin/test|\b(?:npm|yarn|cargo|go|make|mvn|gradlew?) test|"
    r"\b(?:python[\d.]*|node) +(?:-\w +)*[\w./-]+\.(?:py|[cm]?js)\b"
)
_EXIT_STATUS = re.compile(r"""(?:return_?code|exit[ _](?:code|status))["'>: =]+(-?\d+)""", re.IGNORECASE)
_ERROR = re.compile(r"Traceback \(most recent|^[\w.]+(?:Error|Exception):|command not found|timed out", re.MULTILINE)
_FAILURE = re.compile(r"\bFAIL(?:ED)?\b|\b[1-9]\d* failed\b")
_ERROR_MESSAGE = re.compile(r"\b\w+(?:Error|Exception): .{0,80}")
_UNCERTAINTY = re.compile(
    r"\b(?:wait|hmm|however|actually|maybe|perhaps|not sure|unclear|strange|tricky|different approach|"
    r"still (?:fail|not|does|has|get))",
    re.IGNORECASE,
)
_COMPLETION = re.compile(
    r"\b(?:tests? (?:now )?pass|all (?:\w+ )?tests|fix (?:works|is working)|clean ?up|submit|confident|verified|"
    r"summary|final)",
    re.IGNORECASE,
)


@dataclass
class EventDetector:
    """The commands, errors and files of one run so far."""

    read_files: set[str] = field(default_factory=set)
    edited_files: set[str] = field(default_factory=set)
    _scratch_files: set[str] = field(default_factory=set)  # written before they were read, so the agent's own
    _command_hashes: set[int] = field(default_factory=set)
    _error_messages: set[str] = field(default_factory=set)

    def detect_events(self, turn: Turn) -> dict[str, bool]:
        """Return whether each of `EVENTS` occurred in `turn`, the next step of the run."""
        command = "\n".join(map(_unwrap_tool_call, turn.actions))
        is_repeated = bool(command) and hash(command) in self._command_hashes
        self._command_hashes.add(hash(command))
        command, reply, output = (clip_text(text, _MAX_SCANNED_LENGTH) for text in (command, turn.reply, turn.output))
        header, _, body = command.partition("<<")
        header += " " + body.partition("\n")[0]  # the command line, without a here-document
        is_write, is_edit = self._record_writes(command, header)
        # A file may be written and run in one step, on the last line.
        is_test = bool(_TEST.search(header + "\n" + command.rpartition("\n")[2]))
        is_read = not (is_write or is_test) and bool(_READ.search(header))
        if is_read:
            self.read_files |= _find_files(header) - self._scratch_files
        exit_status = _EXIT_STATUS.search(output)
        # Source code that is only displayed may contain the text of an error.
        is_error = bool(exit_status and exit_status[1] != "0") or (not is_read and bool(_ERROR.search(output)))
        is_failure = is_test and (is_error or bool(_FAILURE.search(output)))
        error_messages = set(_ERROR_MESSAGE.findall(output)[-1:] if is_error or is_failure else ())
        is_repeated_error = bool(error_messages & self._error_messages)
        self._error_messages |= error_messages
        return {
            "no_action": not command,
            "repeated_command": is_repeated,
            "error": is_error,
            "repeated_error": is_repeated_error,
            "read": is_read,
            "scratch_write": is_write and not is_edit,
            "edit": is_edit,
            "revert": bool(_REVERT.search(header)),
            "test_passed": is_test and not is_failure,
            "test_failed": is_failure,
            "uncertainty": bool(_UNCERTAINTY.search(reply)),
            "completion": bool(_COMPLETION.search(reply)),
        }

    def _record_writes(self, command: str, header: str) -> tuple[bool, bool]:
        """Return whether `command` writes a file, and whether that is a file of the repository."""
        redirected = _find_files(" ".join(_REDIRECTION.findall(header)))
        self._scratch_files |= redirected - self.read_files
        edited = redirected & self.read_files
        if is_in_place := bool(_EDIT_COMMAND.search(header)):
            edited |= _find_files(command) - self._scratch_files
        elif _WRITE_CALL.search(command):
            edited |= _find_files(command) & self.read_files
        self.edited_files |= edited
        is_edit = bool(edited) or (is_in_place and not _find_files(command))  # some editors act on the open file
        return bool(redirected) or is_in_place or is_edit, is_edit


def _unwrap_tool_call(action: str) -> str:
    """Return a shell command as it is, and a tool call as its name followed by its arguments' values."""
    if call := _TOOL_CALL.fullmatch(action):
        with suppress(ValueError, TypeError):  # the arguments are not JSON, or hold a lone surrogate
            values = (value if isinstance(value, list) else [value] for value in from_json(call[2]).values())
            return " ".join([call[1], *(str(item) for value in values for item in value)])
    return action


def _find_files(text: str) -> set[str]:
    """Return the file names in `text`. Directories are dropped, as a path may be absolute or relative."""
    return {path.rpartition("/")[2] for path in _PATH.findall(text)}
