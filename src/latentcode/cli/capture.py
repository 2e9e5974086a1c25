"""The `capture` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import latentcode
from latentcode.cli import options
from latentcode.cli.output import format_count, print_status
from latentcode.cli.output_checks import check_output, list_model_files
from latentcode.settings import DEFAULT_MODEL


def capture_samples(
    samples: Annotated[Path, Argument(help="A table of samples, or - for standard input.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The safetensors file to write.")],
    tasks: options.OptionalTasks = None,
    column: options.Column = None,
    layer: Annotated[list[int] | None, Option(metavar="N", help="A layer to keep. May repeat. Default: all.")] = None,
    pooling: Annotated[str, Option(metavar="NAME", help="mean or last of the code, or end of the reply.")] = "mean",
    raw: Annotated[bool, Option("--raw", help="Keep comments, and programs that do not parse.")] = False,
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Write the activations of samples, with their row ids and labels."""
    check_output(output, samples, *(tasks or ()), *list_model_files(model))
    task_set = latentcode.load_tasks(*tasks) if tasks else None
    loaded = latentcode.load_samples(samples, task_set, columns=options.parse_columns(column))
    engine = latentcode.Engine(model or DEFAULT_MODEL, device=device, dtype=dtype)
    result = latentcode.capture(loaded, engine, layers=layer, pooling=pooling, normalize=not raw)
    result.save(output)
    if result.skipped:
        index, reason = next(iter(result.skipped.items()))
        print_status(f"Skipped {format_count(len(result.skipped), 'program')}. The first has row id {index}: {reason}.")
    print_status(f"Wrote activations of shape {list(result.activations.shape)} to {output}.")
