"""The exceptions that the command line reports as one message, with no traceback."""

from importlib.util import find_spec


class LatentcodeError(Exception):
    """A failure that the user's input did not cause. Commands exit with status 1."""


class InputError(LatentcodeError, ValueError):
    """A file, option or model is unusable. The message names the fix; commands exit with status 2."""


class ArgumentTypeError(InputError, TypeError):
    """An argument of a public function has the wrong type. The message names the parameter and the expected type."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise an `InputError` that says `purpose` needs `extra`, unless all `modules` are installed."""
    if not all(map(find_spec, modules)):
        raise InputError(f"{purpose} needs the '{extra}' extra. Run: pip install 'latentcode[{extra}]'")
