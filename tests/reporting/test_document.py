import csv
import os
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.image import imread

from latentcode.reporting import figures
from latentcode.reporting.document import Figure, Listing, Report, Table

MARKUP = "<script>document.title='ran'</script><img src=x> $\\bad{$"


@pytest.fixture
def page(tmp_path):
    sections = [
        Figure(
            MARKUP,
            figures.plot_curves([figures.Panel(MARKUP, [1, 2], {MARKUP: [0.1, 0.9]}, {"chance": 0.5})], "x", "y"),
        ),
        Figure("Map", figures.plot_heatmap(np.eye(2), ["a", MARKUP], ["c", "d"])),
        Table("Rows", [{"name": MARKUP, "value": 0.5}]),
        Listing("Code", [(MARKUP, 1.0)]),
    ]
    data = {"rows": [{"name": "=HYPERLINK(1)", "value": -0.5}]}
    return Report("Title", ["The finding.", MARKUP], sections, {"model": MARKUP}, data).write_folder(tmp_path)


def test_report_escapes_markup_and_formulas(page):
    html = page.read_text()
    assert "<script" not in html and "http" not in html.replace("http-equiv", "").partition("base64")[0]
    assert html.index("The finding.") < html.index("<img")
    assert list(csv.reader(page.with_name("rows.csv").read_text().splitlines()))[1] == ["'=HYPERLINK(1)", "-0.5"]


def test_page_renders_in_browser(page, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, "--headless", *flags, "--window-size=1100,1500", f"--screenshot={tmp_path / 'shot.png'}"]
    dom = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=90).stdout
    assert "<title>Title</title>" in dom and dom.count("<img") == 2 and "&lt;script&gt;" in dom
    darkest_blue = np.array([8, 48, 107]) / 255  # of the heatmap, so the images were rendered
    assert (np.abs(imread(tmp_path / "shot.png")[..., :3] - darkest_blue).max(-1) < 0.02).sum() > 1000


def test_report_exports_every_plotted_number(page):
    rows = list(csv.DictReader(page.with_name("figures.csv").read_text().splitlines()))
    assert [(row["x"], float(row["value"])) for row in rows] == [
        *(("1", 0.1), ("2", 0.9), ("", 0.5)),
        *(("c", 1), ("d", 0), ("c", 0), ("d", 1)),
    ]
