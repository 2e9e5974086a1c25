#!/usr/bin/env bash
# Run the two studies of docs/agents.md: training/agents.sh DATA DIRECTORY. About two hours of one core.
set -euo pipefail
data=$1 out=$2 here=$(dirname "$0")

python "$here/agent_runs.py" "$data/tasks/mbpp-full.jsonl.gz" "$out/own" 240
latentcode agent import "$out/own/runs" -o "$out/own.jsonl"
latentcode agent label "$out/own.jsonl" --tasks "$out/own/repositories.jsonl" -o "$out/own.jsonl"
latentcode study horizon "$out/own.jsonl" -o "$out/own-horizon"
latentcode agent fit "$out/own.jsonl" -o "$out/own.probe"

tar -xf "$data/agents/mini_v2_deepseek_lite.tar.gz" -C "$out"
latentcode agent import "$out/mini_v2_deepseek_lite" -o "$out/deepseek.jsonl"
python "$here/balanced_runs.py" "$out/deepseek.jsonl" "$out/public.jsonl" 120
latentcode study horizon "$out/public.jsonl" --first-tokens 4000 -o "$out/public-horizon"
