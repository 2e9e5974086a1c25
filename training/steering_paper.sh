#!/usr/bin/env bash
# Run the paper's own method on a larger model: training/steering_paper.sh DATA_DIRECTORY OUTPUT_DIRECTORY
# It covers two weaknesses to limit the cost. Finished work is cached, so the same command resumes.
# MODEL and MAX_TOKENS override the model and the length of a reply.
set -euo pipefail
data=$1 output=$2
shared=(--model "${MODEL:-HuggingFaceTB/SmolLM3-3B}" --cwe 79 --cwe 502 --max-tokens "${MAX_TOKENS:-256}")
vectors=$output/paper.vectors

mkdir -p "$output"
latentcode steer pairs "${shared[@]}" -n 2 -o "$output/pairs.jsonl"
rm -f "$vectors" "$vectors.failed"
if ! latentcode steer fit "$output/pairs.jsonl" "${shared[@]}" --method mean-difference --exact-pairs 2 -o "$vectors"; then
  vectors=$vectors.failed # vectors that did not beat no steering are measured too
  test -e "$vectors"
fi
latentcode steer evaluate "$vectors" "${shared[@]}" -n 1 --controls -o "$output/result" \
  --ordinary "$data/tasks/MbppPlus-v0.2.0.jsonl.gz" --max-ordinary 30
