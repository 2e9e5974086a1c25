"""Agent runs with a planted signal, and a run monitor that needs no model."""

import random

from latentcode.agents import RunMonitor
from latentcode.agents.formats import parse_run

BUNDLED = RunMonitor.load()
PROMPT = [{"role": "system", "content": "Act."}, {"role": "user", "content": "Fix the parser."}]


def build_step(command, output="", reply="Next.", exit_status=0):
    return [
        {"role": "assistant", "content": f"{reply}\n```bash\n{command}\n```"},
        {"role": "user", "content": f"<returncode>{exit_status}</returncode>\n<output>\n{output}</output>"},
    ]


def build_runs(count, seed=0):
    """Every third run fails. It repeats a failing test from step 3, but is as long as the others at every step."""
    rng, runs = random.Random(seed), []
    for index in range(count):
        is_resolved, messages = index % 3 > 0, list(PROMPT)
        for step in range(rng.randint(8, 20)):
            is_failing = rng.random() < (0.9 if not is_resolved and step >= 2 else 0.05)
            command = f"pytest test_{0 if is_failing else step:02}.py"
            messages += build_step(command, "x" * rng.randint(10, 200), exit_status=int(is_failing))
        task_id = f"owner__repository{index % 7}-{1000 * seed + index}"
        runs.append(parse_run({"messages": messages, "resolved": is_resolved}, task_id))
    return runs


def save_signal_monitor(path, threshold=None):
    """Save the bundled monitor without its probe, whose rows are the last 2 x 1,024, and return `path`."""
    card = BUNDLED.card.model_copy(update={"probe": None, "threshold": threshold})
    RunMonitor(card, BUNDLED.weights[:-2048]).save(path)
    return path
