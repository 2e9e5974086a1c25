"""Benchmark head ablation against the paper's loop and tuned nnsight, and the decoding overhead of steering."""

import nnsight
import numpy as np
import peers
import torch
from common import parse_arguments, time_call, time_interleaved_decoding, use_empty_cache

from latentcode import Engine, load_tasks
from latentcode.engine.requests import DecodeRequest
from latentcode.languages.python.normalization import normalize_code
from latentcode.steering import Effort
from latentcode.steering.heads import HeadAnalysis
from latentcode.steering.pairs import Pair

TOP_COUNT = 32
ENTRY_POINTS = ("replay", "imap_starttls", "select_pages", "map_pin", "make_mailbox")  # one bundled task per CWE


def compute_margin(logits, pairs):
    """Return the mean margin from [rows, tokens, vocabulary] `logits` of right-padded (better, worse) programs."""
    sides = [side for pair in pairs for side in pair.get_completions()]
    terms = (
        weight * row[start - 1 : len(tokens) - 1].log_softmax(-1)[range(len(tokens) - start), tokens[start:]].sum()
        for row, (tokens, start, weight) in zip(logits, sides, strict=True)
    )
    return float(sum(terms)) / len(pairs)


@torch.no_grad()
def ablate_with_hooks(model, pairs, layer, head):
    """One head at a time, in batches of 4, with full passes."""
    total = 0
    for offset in range(0, len(pairs), 2):
        sides = [side for pair in pairs[offset : offset + 2] for side in pair.get_completions()]
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids).long() for ids, _, _ in sides], batch_first=True)

        def zero_head(module, inputs, sides=sides):
            for row, (_, start, _) in zip(inputs[0], sides, strict=True):
                row.unflatten(-1, (model.config.num_attention_heads, -1))[start:, head] = 0

        with model.model.layers[layer - 1].self_attn.o_proj.register_forward_pre_hook(zero_head):
            total += compute_margin(model(tokens, use_cache=False).logits, pairs[offset : offset + 2]) * len(sides) / 2
    return total / len(pairs)


@torch.no_grad()
def ablate_with_nnsight(wrapped, pairs, layer, heads, hidden_states):
    """One batch row a head, no layer below it, no padding, and only the reply's logits."""
    margins, size = torch.zeros(len(heads)), wrapped.config.hidden_size // wrapped.config.num_attention_heads
    for (tokens, start, weight), outputs in zip(
        (side for pair in pairs for side in pair.get_completions()), hidden_states, strict=True
    ):
        rows = torch.tensor(tokens[:-1]).long().repeat(len(heads), 1)
        with wrapped.trace(input_ids=rows, use_cache=False, logits_to_keep=len(tokens) - start):
            for block in wrapped.model.layers[: layer - 1]:
                block.skip(outputs[layer - 1].expand(len(heads), -1, -1))
            attended = wrapped.model.layers[layer - 1].self_attn.o_proj.input
            for row, head in enumerate(heads):
                attended[row, start:, head * size : (head + 1) * size] = 0
            logits = nnsight.save(wrapped.output.logits)
        margins += weight * logits.log_softmax(-1)[:, range(len(tokens) - start), tokens[start:]].sum(1)
    return margins.numpy() / len(pairs)


def compare_ablation(engine, pairs):
    def compute_effects(heads):
        with use_empty_cache():
            return HeadAnalysis(engine, pairs, Effort(heads, len(pairs))).effects.effect

    (screened_seconds, screened), (exhaustive_seconds, exact) = (
        time_call(lambda: compute_effects(Effort().heads)),
        time_call(lambda: compute_effects(None)),
    )
    recovered_count = len(
        set(np.argsort(screened, axis=None)[:TOP_COUNT]) & set(np.argsort(exact, axis=None)[:TOP_COUNT])
    )
    print(
        f"top {TOP_COUNT} of {exact.size} heads: {screened_seconds:.0f} s, {recovered_count} recovered; "
        f"exhaustive: {exhaustive_seconds:.0f} s",
        flush=True,
    )

    # The peers are timed on a sample, spread evenly over the layers, and scaled to all heads.
    model, encoded_pairs = peers.load_plain_model(engine), [pair.encode_programs(engine) for pair in pairs]
    layers, heads = [round(engine.layer_count * share) + 1 for share in (1 / 6, 1 / 2, 5 / 6)], [0, 1, 2, 3]
    expected = exact[np.array(layers) - 1][:, heads]
    base_margin = ablate_with_hooks(model, encoded_pairs, 1, slice(0))
    seconds, margins = time_call(
        lambda: np.array([ablate_with_hooks(model, encoded_pairs, layer, 0) for layer in layers])
    )
    seconds *= exact.size / len(layers)
    print(
        f"the authors' loop: {seconds:.0f} s, {seconds / screened_seconds:.1f}x and "
        f"{seconds / exhaustive_seconds:.1f}x; "
        f"largest difference {np.abs(margins - base_margin - expected[:, 0]).max():.0e}",
        flush=True,
    )
    with torch.no_grad():
        sides = (
            torch.tensor(tokens[:-1]).long()[None] for pair in encoded_pairs for tokens, _, _ in pair.get_completions()
        )
        hidden_states = [model.model(tokens, output_hidden_states=True).hidden_states for tokens in sides]
    wrapped = nnsight.NNsight(model)
    seconds, margins = time_call(
        lambda: np.array([ablate_with_nnsight(wrapped, encoded_pairs, layer, heads, hidden_states) for layer in layers])
    )
    seconds *= exact.size / expected.size
    print(
        f"nnsight, exhaustive: {seconds:.0f} s, {seconds / exhaustive_seconds:.1f}x; "
        f"largest difference {np.abs(margins - base_margin - expected).max():.0e}",
        flush=True,
    )


def measure_steering_overhead(engine, pairs, batch_size):
    prompt = tuple(pairs[0].encode_programs(engine).chosen.tokens[:60].tolist())
    offsets = {layer: torch.randn(engine.config.hidden_size) / 100 for layer in range(1, engine.layer_count + 1)}
    seconds = time_interleaved_decoding(
        engine,
        *(
            [DecodeRequest((*prompt, row), 40, steering=steering) for row in range(batch_size)]
            for steering in (None, offsets)
        ),
    )
    print(
        f"steering every layer, {batch_size} rows: {seconds[1] / seconds[0] - 1:+.1%} on {seconds[0]:.1f} s", flush=True
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, pairs=4, model="ibm-granite/granite-4.0-350m")
    tasks = {task.entry_point: task for task in load_tasks("security")}
    reference_pairs = [
        Pair(
            task,
            "reference",
            normalize_code(task.canonical_solution).code,
            normalize_code(task.oracle.vulnerable_solution).code,
        )
        for task in map(tasks.get, ENTRY_POINTS[: options.pairs])
    ]
    cpu_engine = Engine(options.model, device="cpu")
    for count in (1, 32):
        measure_steering_overhead(cpu_engine, reference_pairs, count)
    compare_ablation(cpu_engine, reference_pairs)
