"""`--workers` and `--ray`, for every command that runs a model or grades."""

import inspect
from functools import wraps
from typing import Annotated, Any

from typer import Option

_OPTIONS = {
    "workers": Annotated[int | None, Option(min=1, max=4096, help="Distribute the work over this many Ray workers.")],
    "ray": Annotated[str | None, Option(metavar="ADDRESS", help="Join this Ray cluster. Default: start one here.")],
}


def add_worker_options(command: Any) -> Any:
    """Return `command` with the options `--workers` and `--ray`, either of which runs it inside a `Cluster`."""

    @wraps(command)
    def run_command(workers: int | None, ray: str | None, **arguments: Any) -> Any:
        if not (workers or ray):
            return command(**arguments)
        from latentcode import Cluster

        with Cluster(workers, ray):
            return command(**arguments)

    return add_parameters(run_command, _OPTIONS)


def add_parameters(command: Any, annotations: dict[str, Any]) -> Any:
    """Declare to Typer the optional parameters in `annotations`, which `command` takes as keywords, and return it."""
    parameters = [item for item in inspect.signature(command).parameters.values() if item.kind != item.VAR_KEYWORD]
    for name, annotation in annotations.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)
    return command
