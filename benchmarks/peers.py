"""Baseline implementations of capture. Each returns [passages, spans, layers, width] for layers 1 and up."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def load_plain_model(engine, dtype=None):
    return AutoModelForCausalLM.from_pretrained(engine.checkpoint.directory, dtype=dtype or engine.dtype).eval()


def _build_batches(passages, order, batch_size):
    for batch_start in range(0, len(order), batch_size):
        indexes = order[batch_start : batch_start + batch_size]
        tokens = torch.zeros(len(indexes), max(len(passages[index].tokens) for index in indexes), dtype=torch.long)
        weights = torch.zeros(len(indexes), len(passages[0].spans), tokens.shape[1])
        mask = torch.zeros_like(tokens)
        for row, index in enumerate(indexes):
            length = len(passages[index].tokens)
            tokens[row, :length], mask[row, :length] = torch.tensor(passages[index].tokens), 1
            for span_index, (start, stop) in enumerate(passages[index].spans):
                weights[row, span_index, start:stop] = 1 / (stop - start)
        yield indexes, tokens, mask, weights


def _sort_by_length(passages):
    return sorted(range(len(passages)), key=lambda index: len(passages[index].tokens))


def _stack_in_order(results):
    return np.stack([results[index].cpu().numpy() for index in sorted(results)])


@torch.no_grad()
def capture_like_papers(model, passages):
    """Batches of 8 in file order, padded, with all hidden states and all logits."""
    results, last = {}, []
    # transformers puts the final norm on its last hidden state; this keeps every layer comparable.
    with model.model.layers[-1].register_forward_hook(lambda _, __, output: last.append(output)):
        for indexes, tokens, mask, weights in _build_batches(passages, list(range(len(passages))), 8):
            states = model(input_ids=tokens, attention_mask=mask, output_hidden_states=True).hidden_states
            pooled = torch.stack([weights @ layer.float() for layer in (*states[1:-1], last.pop())], 2)
            results.update(zip(indexes, pooled, strict=True))
    return _stack_in_order(results)


@torch.inference_mode()
def capture_with_hooks(model, passages, batch_size=4):
    """Sorted by length, no mask, no cache, no logits, pooled in hooks."""
    results = {}
    for indexes, tokens, _, weights in _build_batches(passages, _sort_by_length(passages), batch_size):
        pooled, tokens, weights = [], tokens.to(model.device), weights.to(model.device)

        def pool_output(module, inputs, output, pooled=pooled, weights=weights):
            pooled.append(weights @ output.float())

        hooks = [layer.register_forward_hook(pool_output) for layer in model.model.layers]
        model.model(input_ids=tokens, use_cache=False)
        for hook in hooks:
            hook.remove()
        results.update(zip(indexes, torch.stack(pooled, 2), strict=True))
    return _stack_in_order(results)


@torch.no_grad()
def capture_with_nnsight(wrapped, passages, batch_size):
    """Tuned like `capture_with_hooks`: it pools inside the trace and stops before the logits."""
    import nnsight

    results = {}
    for indexes, tokens, _, weights in _build_batches(passages, _sort_by_length(passages), batch_size):
        with wrapped.trace(input_ids=tokens, use_cache=False) as tracer:
            pooled = nnsight.save([])
            for layer in wrapped.model.layers:
                pooled.append(weights @ layer.output.float())
            tracer.stop()
        results.update(zip(indexes, torch.stack(pooled, 2), strict=True))
    return _stack_in_order(results)
