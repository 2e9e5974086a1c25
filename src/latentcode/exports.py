"""A package's public names, imported on first use and wrapped in the argument checks of `arguments`.

Every command imports this module before it can handle Ctrl-C, so it imports nothing else until a name is requested.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing `typing` takes milliseconds
if TYPE_CHECKING:
    from collections.abc import Callable


def attach_exports(package_name: str, init_file: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for the package whose public names the stub beside `init_file` lists."""

    def get_export(name: str) -> object:
        import lazy_loader

        from latentcode.arguments import add_argument_checks

        load_export, _, names = lazy_loader.attach_stub(package_name, init_file)
        value = names if name == "__all__" else add_argument_checks(load_export(name), package_name)
        setattr(sys.modules[package_name], name, value)
        return value

    return get_export, lambda: list(sys.modules[package_name].__all__)
