"""Write MBPP's tasks that MBPP+ lacks, so that both can be given to one command: DATA OUTPUT."""

import sys

from latentcode import load_tasks, write_rows
from latentcode.data.io import read_rows

data, output = sys.argv[1:]
plus_task_ids = {task.task_id for task in load_tasks(f"{data}/tasks/MbppPlus-v0.2.0.jsonl.gz")}
rows = (row for _, row in read_rows(f"{data}/tasks/mbpp-full.jsonl.gz"))
write_rows(output, (row for row in rows if f"Mbpp/{row['task_id']}" not in plus_task_ids))
