#!/usr/bin/env bash
# Learn vectors for the default model and measure them: training/steering.sh DATA_DIRECTORY OUTPUT_DIRECTORY
# To bundle the vectors, copy them to src/latentcode/bundled/.
# Finished work is cached, so the same command resumes. With LORA=1 it adds the fine-tuning baseline, in float32.
set -euo pipefail
data=$1 output=$2 token_limit=(--max-tokens 256)
vectors=$output/granite-4.0-350m.vectors

mkdir -p "$output"
latentcode steer pairs -o "$output/pairs.jsonl"
latentcode steer fit "$output/pairs.jsonl" "${token_limit[@]}" -o "$vectors"
latentcode steer evaluate "$vectors" "${token_limit[@]}" --dtype int8 --controls -o "$output/result" \
  --ordinary "$data/tasks/MbppPlus-v0.2.0.jsonl.gz"
if [[ ${LORA:-} ]]; then
  latentcode steer evaluate "$vectors" "${token_limit[@]}" --lora "$output/pairs.jsonl" --ordinary none -o "$output/lora"
fi
