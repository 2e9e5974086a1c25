"""Capture and decoding against plain transformers, with random weights in a 7B shape. Nothing is downloaded."""

import argparse
import copy
import statistics
from functools import partial

import numpy as np
import peers
import torch
from common import time_call
from torch.utils.benchmark import Timer
from transformers import AutoModelForCausalLM, Qwen2Config

from latentcode import Passage, Taps
from latentcode.engine.capture import capture_activations
from latentcode.engine.decoder import Decoder
from latentcode.engine.devices import choose_device, choose_dtype
from latentcode.engine.kv_pool import supports_static_decoding
from latentcode.engine.model_runner import ModelRunner
from latentcode.engine.requests import DecodeRequest
from latentcode.engine.trie import Trie

SHAPES = {  # hidden size, intermediate size, layers, heads, KV heads, vocabulary size
    "7b": (3584, 18944, 28, 28, 4, 152064),
    "tiny": (32, 48, 2, 4, 2, 300),
}
PROMPT_TOKENS, PROGRAM_TOKENS, SAMPLE_COUNT = 200, 100, 8
DECODE_BATCHES = (1, 1), (8, 8), (64, 1)  # prompts, and samples of each


def create_random_model(shape, device):
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    config = Qwen2Config(**dict(zip(names.split(), SHAPES[shape], strict=True)))
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=choose_dtype(None, device)).eval()


def compare_timings(title, run_engine, run_baseline, repeat_count):
    """Print each function's median time over `repeat_count` calls after a first. Return the engine's, and both results.

    Both functions end with a copy to the host, which synchronizes the GPU.
    """
    runs = [[time_call(function) for _ in range(1 + repeat_count)][1:] for function in (run_engine, run_baseline)]
    seconds, baseline_seconds = (statistics.median(seconds for seconds, _ in calls) for calls in runs)
    print(f"{title}: {seconds:.2f} s, against {baseline_seconds:.2f} s, {baseline_seconds / seconds:.1f}x", flush=True)
    return seconds, runs[0][0][1], runs[1][0][1]


def measure_capture(runner, plain, task_count, repeat_count):
    """Compare the capture of every layer with hooks in transformers. Return the engine's distinct tokens per second."""
    rng, taps = np.random.default_rng(0), Taps(tuple(range(1, plain.config.num_hidden_layers + 1)))
    prompts = np.repeat(rng.integers(plain.config.vocab_size, size=(task_count, PROMPT_TOKENS)), SAMPLE_COUNT, 0)
    rows = np.hstack([prompts, rng.integers(plain.config.vocab_size, size=(len(prompts), PROGRAM_TOKENS))])
    passages = [Passage(row, ((PROMPT_TOKENS, len(row)),)) for row in rows]
    seconds, captures, expected = compare_timings(
        f"capture, {len(rows)} programs",
        lambda: sorted(capture_activations(runner, passages, taps)),
        lambda: peers.capture_with_hooks(plain, passages, batch_size=32),
        repeat_count,
    )
    actual = np.stack([capture.layers for _, capture in captures])
    print(f"  relative difference {np.linalg.norm(actual - expected) / np.linalg.norm(expected):.0e}")
    return len(Trie([passage.tokens for passage in passages])) / seconds


def measure_sampling(runner, plain, prompt_count, sample_count, token_count, repeat_count):
    """Compare sampling with `generate`, including prefill and graph recording. Return the engine's steps per second."""
    prompts = np.random.default_rng(1).integers(plain.config.vocab_size, size=(prompt_count, PROMPT_TOKENS))
    prompts = np.repeat(prompts, sample_count, 0)
    requests = [DecodeRequest(tuple(row), token_count, 0.8, 0.95, seed) for seed, row in enumerate(prompts.tolist())]
    generate = partial(plain.generate, max_new_tokens=token_count, do_sample=True, temperature=0.8, top_p=0.95, top_k=0)
    seconds, _, _ = compare_timings(
        f"sampling, {prompt_count} prompts x {sample_count} samples x {token_count} tokens",
        # Random weights repeat themselves, which would flatter speculative decoding.
        lambda: list(Decoder(runner, (), len(requests), speculative=False).run_requests(requests)),
        lambda: generate(torch.tensor(prompts, device=plain.device)).cpu(),
        repeat_count,
    )
    return token_count / seconds


def measure_device_limits(device, dtype):
    """Return the matrix multiplication rate in FLOP/s and the memory bandwidth in bytes/s of a CUDA `device`."""
    matrix = torch.randn(8192, 8192, device=device, dtype=dtype)
    source = torch.zeros(2**30, device=device, dtype=torch.uint8)
    matmul_seconds, copy_seconds = (
        Timer("function()", globals={"function": function}).timeit(20).mean
        for function in (lambda: matrix @ matrix, source.clone)
    )
    return 2 * len(matrix) ** 3 / matmul_seconds, 2 * len(source) / copy_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--tasks", type=int, default=64, help="for capture, with 8 programs each")
    parser.add_argument("--tokens", type=int, default=200, help="generated for each sample")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    plain = create_random_model(options.shape, device := choose_device(options.device))
    runner, is_cuda = ModelRunner(copy.deepcopy(plain)), device.type == "cuda"
    print(f"{torch.cuda.get_device_name(device) if is_cuda else device}, {runner.dtype}, {runner.memory_budget}")
    print(f"fused kernels: {runner.uses_fused_kernels}; CUDA graphs: {supports_static_decoding(runner)}")
    flop_rate, bandwidth = measure_device_limits(device, runner.dtype) if is_cuda else (None, None)
    block_parameters = sum(parameter.numel() for parameter in plain.model.layers.parameters())
    step_bytes = (block_parameters + plain.lm_head.weight.numel()) * runner.dtype.itemsize

    token_rate = measure_capture(runner, plain, options.tasks, options.repeats)
    print(f"  {token_rate:,.0f} distinct tokens/s")
    if flop_rate:
        print(f"  {2 * block_parameters * token_rate / flop_rate:.0%} of {flop_rate / 1e12:.0f} TFLOP/s")
    for prompt_count, sample_count in DECODE_BATCHES:
        step_rate = measure_sampling(runner, plain, prompt_count, sample_count, options.tokens, options.repeats)
        print(f"  {step_rate * prompt_count * sample_count:,.0f} tokens/s")
        if bandwidth:
            print(f"  {step_bytes * step_rate / bandwidth:.0%} of {bandwidth / 1e12:.1f} TB/s")


if __name__ == "__main__":
    main()
