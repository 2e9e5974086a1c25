"""Helpers for the benchmark scripts: arguments, timers, an empty cache and candidate programs."""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from latentcode import load_samples, load_tasks
from latentcode.languages import extract_sample_code
from latentcode.languages.python.normalization import normalize_code
from latentcode.settings import count_usable_cores
from latentcode.stats.splits import shuffle_keys

COMMAND = Path(sys.executable).parent / "latentcode"


def parse_arguments(description, **defaults):
    """Parse the data directory and one option for each of `defaults`, and print the CPU model."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of public data; see docs/figures.md")
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    options = parser.parse_args()
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    print(f"{names[0] if names else platform.processor()}, {count_usable_cores()} cores", flush=True)
    return options


def time_call(function):
    """Return the seconds that `function()` takes, and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def measure_process(*command):
    """Run `command`, and return its duration in seconds and a text with that and its peak resident memory."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    seconds, (_, status, usage) = time_call(lambda: os.wait4(process.pid, 0))
    assert status == 0, command
    return seconds, f"{seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


@contextmanager
def use_empty_cache():
    """Point the cache at a new temporary directory, and yield that directory."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LATENTCODE_CACHE"] = directory
        yield Path(directory)


def capture_all_layers(engine, passages):
    """Capture every layer of `passages` as `rank` does, writing to an empty activation cache."""
    with use_empty_cache():
        results = dict(engine.capture(passages, engine.all_layer_taps))
    return np.stack([results[index].layers for index in range(len(passages))])


def time_interleaved_decoding(engine, *arms):
    """Return the decoding seconds of two lists of requests. Their steps alternate, so that drift affects both."""
    from latentcode.engine.decoder import Decoder

    list(Decoder(engine.model_runner, ()).run_requests(arms[0][:1]))  # weights are packed on first use
    # With speculative decoding, arms that generate different tokens would do different work.
    decoders, seconds = [Decoder(engine.model_runner, (), speculative=False) for _ in arms], [0, 0]
    for decoder, requests in zip(decoders, arms, strict=True):
        for request in requests:
            decoder.submit_request(request)
    for step in range(arms[0][0].max_tokens):
        for arm in (step % 2, 1 - step % 2):
            seconds[arm] += time_call(decoders[arm].run_step)[0]
    return seconds


def load_candidates(data, per_task=8):
    """Return (task, programs) for each HumanEval task with `per_task` distinct samples, in a fixed random order."""
    tasks = load_tasks(data / "tasks/HumanEval.jsonl.gz")
    codes = {}
    for sample in load_samples(data / "samples/humaneval/one-model-20-per-task.jsonl.gz", tasks):
        if code := normalize_code(extract_sample_code(sample), sample.task.entry_point).code:
            codes.setdefault(sample.task.task_id, {})[code] = None
    return [
        (tasks.get_task(task_id, ""), list(codes[task_id])[:per_task])
        for task_id in shuffle_keys(list(codes))
        if len(codes[task_id]) >= per_task
    ]
