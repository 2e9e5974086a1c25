#!/usr/bin/env bash
# The runs that the docs report: training/studies.sh DATA OUTPUT_DIRECTORY. About two hours of one core.
set -euo pipefail
data=$1 output_directory=$2
format_sample_flags() { for file in "$@"; do printf -- '--samples %s ' "$file"; done; }
humaneval=(--tasks "$data/tasks/HumanEval.jsonl.gz" $(format_sample_flags "$data"/samples/humaneval/{one-model*,*.json}))
bigcodebench=(--tasks "$data/tasks/BigCodeBench.jsonl.gz:instruct" $(format_sample_flags "$data"/samples/bigcodebench/*_results.json.gz))
sources=(--source "$data/tasks/MbppPlus-v0.2.0.jsonl.gz" --source synthetic $(format_sample_flags "$data"/samples/mbpp/*.json))

latentcode study directions "${humaneval[@]}" "${sources[@]}" -o "$output_directory/directions-humaneval"
latentcode study mutants "${humaneval[@]}" --framing neutral --max-mutants 8 --max-confounds 3 -o "$output_directory/mutants-humaneval"
latentcode study directions "${bigcodebench[@]}" "${sources[@]}" --framing neutral --max-tasks 60 -o "$output_directory/directions-bigcodebench"
latentcode study mutants "${bigcodebench[@]}" --framing neutral --max-tasks 60 --max-mutants 5 --max-confounds 2 \
  -o "$output_directory/mutants-bigcodebench"
latentcode study tests --tasks "$data/tasks/MbppPlus-v0.2.0.jsonl.gz" --max-tasks 152 --max-tokens 300 -o "$output_directory/tests"
