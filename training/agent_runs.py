"""Run the default model on MBPP mutants under mini-swe-agent, in the sandbox: agent_runs.py TASKS DIRECTORY COUNT.

DIRECTORY receives the inputs of `latentcode agent import` and `agent label`. Existing runs are skipped.
"""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minisweagent.agents.default import DefaultAgent

from latentcode import Sandbox, load_tasks, mutate, write_rows
from latentcode.agents.live import Watched
from latentcode.agents.recording import Recorded
from latentcode.languages.python.normalization import normalize_code
from latentcode.stats.splits import shuffle_keys

MAX_TURNS, THREAD_COUNT, MAX_PROGRAM_LENGTH = 5, 64, 220
# A small model follows the format only if its reply is prefilled. An action is the new text of solution.py.
OPENING, ACTION_REGEX = "```python\n", r"```python\n(.*?)\n```"
# The agent's one tool. It runs the first test only; the labels come from all of them.
EDIT_SCRIPT = """cat > new; cmp -s new solution.py && same=1; mv new solution.py
if ! python -SB check.py > /dev/null 2> errors; then echo "Failed: $(tail -n 1 errors | cut -c -100). Try another way."
elif [ "$same" ]; then echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT
else echo "The example passes. Send the same code to submit it."; fi
rm errors
"""


class Editor(Recorded):
    def execute(self, action):
        return super().execute({"command": f"printf '%s\\n' {shlex.quote(action['command'])} | bash edit"})


def create_repository(mutant, directory):
    checks = [line for line in mutant.task.tests.splitlines() if line.startswith("assert")]
    hidden_tests = "from solution import *\n" + "".join(
        f"def test_{n}():\n    {line}\n" for n, line in enumerate(checks)
    )
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "solution.py").write_text(normalize_code(mutant.code).code.rstrip() + "\n")
    (directory / "check.py").write_text(f"from solution import *\n{checks[0]}\n")
    (directory / "edit").write_text(EDIT_SCRIPT)
    return {
        "task_id": directory.name,
        "workspace": f"repositories/{directory.name}",
        "test_files": {"test_all.py": hidden_tests},
    }


def run_agent(mutant, workspace, output_path):
    model = Watched(
        opening=OPENING,
        action_regex=ACTION_REGEX,
        temperature=1,
        max_tokens=120,
        observation_template="{{output.output | trim}}",
        format_error_template="Too long. Send only the function.",
    )
    templates = {"system_template": "You fix bugs in Python code.", "instance_template": "{{task}}"}
    agent = DefaultAgent(model, Editor(cwd=str(workspace)), step_limit=MAX_TURNS, **templates)
    code = (workspace / "solution.py").read_text()
    agent.run(f"{mutant.task.prompt}\nThis solution.py has a bug. Send the corrected code.\n```python\n{code}```")
    agent.save(output_path)


def main(source, directory, count):
    tasks = {
        task.task_id: task
        for task in load_tasks(source)
        if len(task.canonical_solution) <= MAX_PROGRAM_LENGTH and len(task.prompt) <= 250
    }
    with Sandbox() as sandbox:
        killed = mutate([tasks[name] for name in shuffle_keys(list(tasks))], sandbox, max_count=2).killed
    mutants = list({mutant.task: mutant for mutant in killed}.values())[: int(count)]
    workspaces = [Path(directory, "repositories", mutant.task.task_id.replace("/", "-")) for mutant in mutants]
    write_rows(Path(directory, "repositories.jsonl"), list(map(create_repository, mutants, workspaces, strict=False)))
    jobs = zip(
        mutants,
        workspaces,
        (Path(directory, "runs", f"{workspace.name}.traj.json") for workspace in workspaces),
        strict=True,
    )
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(lambda job: run_agent(*job), [job for job in jobs if not job[2].exists()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
