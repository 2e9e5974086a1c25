#!/usr/bin/env bash
# Fit the small probe and measure it: training/run.sh DATA. About an hour on two cores with native bfloat16.
set -euo pipefail
data=$1 script_dir=$(dirname "$0") temp_dir=$(mktemp -d)
trap 'rm -rf "$temp_dir"' EXIT

python "$script_dir/other_mbpp_tasks.py" "$data" "$temp_dir/other-mbpp.jsonl"
mbpp=(--tasks "$data/tasks/MbppPlus-v0.2.0.jsonl.gz" --tasks "$temp_dir/other-mbpp.jsonl" --dtype bfloat16)
unseen=(--unseen-author mistral-7b-instruct-v0.2 --unseen-author mistral2-instruct-dpo)

latentcode fit "$script_dir/granite-mbpp.jsonl.gz" "$script_dir/smollm2-mbpp.jsonl.gz" "$data"/samples/mbpp/*.json \
  "$data"/samples/bigcodebench/*_eval_results.json.gz "${mbpp[@]}" "${unseen[@]}" \
  --tasks "$data/tasks/BigCodeBench.jsonl.gz:instruct" -o "$script_dir/../src/latentcode/bundled/granite-4.0-350m.probe"

# From the published MBPP+ answers alone: the paper's method, as a baseline, and ours, checked on unseen authors.
paper=(--method mean-difference --protocol paper -o "$temp_dir/paper.probe")
latentcode fit "$data"/samples/mbpp/*.json "${mbpp[@]}" "${paper[@]}"
latentcode fit "$data"/samples/mbpp/*.json "${mbpp[@]}" "${unseen[@]}" -o "$temp_dir/six-authors.probe"

latentcode evaluate --probe small "$script_dir/granite-mbpp-held-out.jsonl.gz" "${mbpp[@]}" --against "$temp_dir/paper.probe"

# HumanEval is scored in float32, the default dtype on a CPU.
latentcode fit "$data"/samples/mbpp/*.json --tasks "$data/tasks/MbppPlus-v0.2.0.jsonl.gz" "${paper[@]}"
latentcode evaluate --probe small "$data/samples/humaneval/one-model-20-per-task.jsonl.gz" --tasks "$data/tasks/HumanEval.jsonl.gz" \
  --against "$temp_dir/paper.probe"
latentcode evaluate --probe small "$script_dir/granite-humaneval.jsonl.gz" --tasks "$data/tasks/HumanEvalPlus-v0.1.10.jsonl.gz" \
  --against "$temp_dir/paper.probe"
python "$script_dir/own_model.py" "$data"
