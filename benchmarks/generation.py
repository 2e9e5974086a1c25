"""Benchmark generation, singly and with 8 samples per task, against transformers' `generate` and `generate_batch`.

`--only int8` compares batched sampling in int8 with float32 instead.
"""

import copy

import peers
import torch
from common import parse_arguments, time_call, use_empty_cache
from transformers import ContinuousBatchingConfig, GenerationConfig

from latentcode import Engine, LocalAuthor, Sampling, generate, load_tasks
from latentcode.languages.prompts import OPENING_FENCE, format_generation_prompt

SAMPLING = Sampling(temperature=0.8, top_p=0.95, max_tokens=256)


def generate_uncached(backend, tasks, n, sampling):
    with use_empty_cache():
        return generate(tasks, backend, n, sampling)


def build_stop_options(tokenizer, max_tokens):
    """The baselines also stop at the closing fence, so no implementation generates unused tokens."""
    eos_ids = [
        tokenizer.eos_token_id,
        *(token_id for text, token_id in tokenizer.get_vocab().items() if text.startswith("```")),
    ]
    return {"max_new_tokens": max_tokens, "eos_token_id": eos_ids, "pad_token_id": tokenizer.pad_token_id}


def run_generate(model, prompts, config):
    width = max(map(len, prompts))
    tokens = torch.tensor([[config.pad_token_id] * (width - len(prompt)) + prompt for prompt in prompts])
    output = model.generate(tokens, attention_mask=tokens != config.pad_token_id, generation_config=config)
    return [[token for token in row if token != config.pad_token_id] for row in output[:, width:].tolist()]


def run_generate_batch(model, prompts, config):
    batching = ContinuousBatchingConfig(num_blocks=768, page_size=32, max_batch_tokens=256)
    results = model.generate_batch(prompts, copy.deepcopy(config), batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def encode_prompts(engine, tasks):
    return [engine.chat.encode(format_generation_prompt(task), OPENING_FENCE).tokens.tolist() for task in tasks]


def compare_single_requests(backend, model, tasks):
    """Decoding is greedy, so all outputs match. transformers runs with and without prompt lookup decoding."""
    sampling, chat = Sampling(max_tokens=SAMPLING.max_tokens), backend.engine.chat
    seconds, samples = time_call(lambda: [generate_uncached(backend, [task], 1, sampling)[0] for task in tasks])
    tokens = sum(sample.row["tokens"] for sample in samples)
    print(f"one at a time: latentcode {tokens / seconds:.0f} tokens/s ({seconds:.0f} s)", flush=True)
    for name, lookup in (("generate", None), ("generate with prompt lookup", 10)):
        stop_options = build_stop_options(chat.tokenizer, sampling.max_tokens)
        config = GenerationConfig(do_sample=False, prompt_lookup_num_tokens=lookup, **stop_options)
        baseline_seconds, replies = time_call(
            lambda config=config: [
                run_generate(model, [prompt], config)[0] for prompt in encode_prompts(backend.engine, tasks)
            ]
        )
        equal_count = sum(
            sample.row["reply"] == OPENING_FENCE + chat.decode(ids)
            for sample, ids in zip(samples, replies, strict=True)
        )
        rate = sum(map(len, replies)) / baseline_seconds
        print(
            f"{name}: {rate:.0f} tokens/s, {tokens / seconds / rate:.1f}x; {equal_count} identical replies", flush=True
        )


def measure_sampling_rate(dtype, tasks):
    """Return the tokens per second of 8 samples for each of `tasks` in `dtype`, without loading."""
    backend = LocalAuthor(Engine(device="cpu", dtype=dtype))
    generate_uncached(backend, tasks[:1], 1, Sampling(max_tokens=2))
    seconds, samples = time_call(lambda: generate_uncached(backend, tasks, 8, SAMPLING))
    token_count = sum(sample.row["tokens"] for sample in samples)
    print(f"{dtype}: {token_count} tokens in {seconds:.1f} s, {token_count / seconds:.0f} tokens/s", flush=True)
    return token_count / seconds


def main():
    options = parse_arguments(__doc__, tasks=8, alone=2, only="")
    tasks = list(load_tasks(options.data / "tasks/MbppPlus-v0.2.0.jsonl.gz"))[101::35][: options.tasks]
    if options.only == "int8":
        int8_rate, float32_rate = (measure_sampling_rate(dtype, tasks) for dtype in ("int8", "float32"))
        print(f"int8 is {int8_rate / float32_rate:.2f}x float32")
        return
    backend = LocalAuthor(engine := Engine(device="cpu"))
    model, tokenizer = peers.load_plain_model(engine), engine.chat.tokenizer
    prompts, stop_options = encode_prompts(engine, tasks), build_stop_options(tokenizer, SAMPLING.max_tokens)

    greedy = generate_uncached(backend, tasks, 1, Sampling(max_tokens=SAMPLING.max_tokens))
    baseline = run_generate(model, prompts, GenerationConfig(do_sample=False, **stop_options))
    equal_count = sum(
        sample.row["reply"] == OPENING_FENCE + engine.chat.decode(ids)
        for sample, ids in zip(greedy, baseline, strict=True)
    )
    print(f"greedy: {equal_count} of {len(tasks)} replies are identical to those of generate")

    if options.alone:
        longer = list(load_tasks(options.data / "tasks/BigCodeBench.jsonl.gz"))[100::100]
        compare_single_requests(backend, model, tasks[: options.alone] + longer[: options.alone])

    seconds, samples = time_call(lambda: generate_uncached(backend, tasks, 8, SAMPLING))
    rate = sum(sample.row["tokens"] for sample in samples) / seconds
    print(f"latentcode: {rate:.0f} useful tokens/s ({seconds:.0f} s)", flush=True)
    config = GenerationConfig(
        do_sample=True, temperature=SAMPLING.temperature, top_p=SAMPLING.top_p, top_k=0, **stop_options
    )
    repeated_prompts = [prompt for prompt in prompts for _ in range(8)]
    for name, run_baseline in (("generate", run_generate), ("generate_batch", run_generate_batch)):
        torch.manual_seed(0)
        seconds, replies = time_call(lambda run_baseline=run_baseline: run_baseline(model, repeated_prompts, config))
        baseline_rate = sum(map(len, replies)) / seconds
        print(
            f"{name}: {baseline_rate:.0f} useful tokens/s ({seconds:.0f} s, {len(replies)} replies), "
            f"{rate / baseline_rate:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
