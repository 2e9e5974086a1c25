"""Take as many resolved runs as unresolved ones, in a fixed random order: balanced_runs.py RUNS OUTPUT COUNT."""

import sys

from latentcode import write_rows
from latentcode.agents import load_runs
from latentcode.stats.splits import shuffle_keys

source, output, count = sys.argv[1:]
runs = {run.source: run for run in load_runs(source)}
ordered = [runs[name] for name in shuffle_keys(list(runs))]
groups = ([run for run in ordered if run.resolved is outcome][: int(count) // 2] for outcome in (True, False))
write_rows(output, [run.to_row() for group in groups for run in group])
