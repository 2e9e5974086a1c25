"""A report: findings, then figures and tables, in one self-contained HTML file."""

import base64
import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from latentcode.data.delimited import escape_formula
from latentcode.data.io import PathLike, write_bytes
from latentcode.data.overwrite import get_file_guard
from latentcode.errors import InputError
from latentcode.stats.bootstrap import Estimate


@dataclass(frozen=True)
class Table:
    """A section of rows. If `collapsed`, it is hidden until it is expanded."""

    title: str
    rows: Sequence[Mapping[str, Any]]
    note: str = ""
    collapsed: bool = False

    @property
    def columns(self) -> list[str]:
        """The keys of all rows, in order of first appearance."""
        return list(dict.fromkeys(name for row in self.rows for name in row))


class PlotPoint(NamedTuple):
    """One plotted number, with any interval. The field names are columns of figures.csv."""

    panel: str
    series: str
    x: int | str | None
    value: float
    low: float | None = None
    high: float | None = None


class Plot(NamedTuple):
    """A PNG image, and every number that it shows."""

    png: bytes
    points: Sequence[PlotPoint]


@dataclass(frozen=True)
class Figure:
    """A section with one plot."""

    title: str
    plot: Plot
    note: str = ""


@dataclass(frozen=True)
class Listing:
    """A section of source lines, each with a highlight intensity from 0 to 1."""

    title: str
    lines: Sequence[tuple[str, float]]
    note: str = ""


Section = Table | Figure | Listing


@dataclass(frozen=True)
class Report:
    """The result of a study or evaluation. `data` holds the rows of each CSV file, by file stem.

    `directions` holds the tensors of directions.safetensors.
    """

    title: str
    findings: Sequence[str]
    sections: Sequence[Section]
    settings: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    directions: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

    def render_html(self) -> str:
        """Return the page, with all text escaped and all images inline."""
        from jinja2 import Environment, PackageLoader

        environment = Environment(loader=PackageLoader("latentcode.reporting", "."), autoescape=True)
        environment.filters.update(cell=format_cell, base64=lambda data: base64.b64encode(data).decode())
        return environment.get_template("page.html").render(report=self, settings=self._format_settings())

    def write_html(self, path: PathLike) -> None:
        """Write the page to `path`."""
        write_bytes(path, self.render_html().encode(errors="replace"))

    def write_folder(self, output_directory: PathLike) -> Path:
        """Write report.html, settings.json and the data files to `output_directory`, and return the page's path.

        Raises:
            InputError: A file that is not from an earlier report would be overwritten.
        """
        files = {f"{name}.csv": _encode_csv(rows) for name, rows in self.data.items()}
        if figures := [section for section in self.sections if isinstance(section, Figure)]:
            rows = [{"figure": figure.title, **point._asdict()} for figure in figures for point in figure.plot.points]
            files["figures.csv"] = _encode_csv(rows)
        if self.directions:
            files["directions.safetensors"] = safetensors.numpy.save(dict(self.directions))
        check_report_files(output_directory, ["report.html", "settings.json", *files])
        # Written first, because it marks the directory as a report, which a rerun may then overwrite.
        write_bytes(Path(output_directory, "settings.json"), self._format_settings().encode(errors="replace"))
        for name, data in files.items():
            write_bytes(Path(output_directory, name), data)
        self.write_html(page := Path(output_directory, "report.html"))
        return page

    def _format_settings(self) -> str:
        settings = {**self.settings, "latentcode": version("latentcode")}
        return json.dumps(settings, indent=2, default=str, ensure_ascii=False) + "\n"


def check_report_files(output_directory: PathLike, names: Iterable[str]) -> None:
    """Raise `InputError` if a file in `names` exists in `output_directory` and is not part of an earlier report."""
    settings_path = Path(output_directory, "settings.json")
    is_earlier_report = settings_path.is_file() and b'\n  "latentcode": ' in settings_path.read_bytes()
    for path in (Path(output_directory, name) for name in names):
        get_file_guard().check_write(path)
        if path.exists() and not is_earlier_report:
            raise InputError(f"{path} is not from an earlier report, and would be lost. Name another output directory.")


def format_cell(value: Any) -> str:
    """Return `value` as table text: empty for None, and with three decimals for a float."""
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def flatten_estimates(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return `row` with each `Estimate` replaced by three numeric columns."""
    parts = (value.to_columns(name) if isinstance(value, Estimate) else {name: value} for name, value in row.items())
    return {name: value for part in parts for name, value in part.items()}


def _encode_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    table, buffer = Table("", [flatten_estimates(row) for row in rows]), io.StringIO()
    writer = csv.DictWriter(buffer, table.columns)
    writer.writeheader()
    for row in table.rows:
        writer.writerow({name: escape_formula(cell) if isinstance(cell, str) else cell for name, cell in row.items()})
    return buffer.getvalue().encode(errors="replace")
