"""Capture the activations of many passages, pooling them over spans inside each forward pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from latentcode.engine.architecture import resize_heads
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.passages import Capture, Passage, Taps
from latentcode.engine.trie import Trie


def capture_activations(runner: ModelRunner, passages: Sequence[Passage], taps: Taps) -> Iterator[tuple[int, Capture]]:
    """Yield (index, capture) at `taps` as each of `passages` finishes. A capture does not depend on the others."""
    if passages:
        capture = _capture_packed if runner.supports_packing else _capture_padded
        yield from runner.memory_budget.run_with_retries(lambda pending: capture(runner, pending, taps), passages)


def _capture_packed(runner: ModelRunner, passages: Sequence[Passage], taps: Taps) -> Iterator[tuple[int, Capture]]:
    trie = Trie([passage.tokens for passage in passages])
    # A passage holds memory only from its first requested node to its last node.
    pending = [_PassageSums(index, passage, trie.paths[index]) for index, passage in enumerate(passages)]
    pending.sort(key=lambda sums: -sums.first_node)
    # A pass without logits must still run every layer if a later pass needs its KV cache for logits.
    min_layer_count = len(runner.architecture.blocks) if any(passage.scored for passage in passages) else 1
    active: list[_PassageSums] = []
    previous_captures: Iterable[tuple[int, Capture]] = ()
    for nodes, layout in runner.plan_trie_passes(trie):
        while pending and pending[-1].first_node < nodes.stop:
            active.append(pending.pop())
        pooler = _ActivationPooler(active, nodes, taps, runner)
        hooks = pooler.create_hooks(min_layer_count)
        runner.run_trie_pass(trie, nodes, layout, hooks, pooler.logit_indexes)
        yield from previous_captures  # the host's work, and the caller's, runs while a GPU computes this pass
        pooler.copy_to_host()
        previous_captures = pooler.finish_passages()
        active = [sums for sums in active if sums.path[-1] >= nodes.stop]
    yield from previous_captures


def _capture_padded(runner: ModelRunner, passages: Sequence[Passage], taps: Taps) -> Iterator[tuple[int, Capture]]:
    """Capture without packing. Padding goes on the right, where the causal mask hides it from every real token."""
    pending = sorted(range(len(passages)), key=lambda index: len(passages[index].tokens))
    # Padding changes the last bits of attention, which int8 rounding amplifies.
    max_tokens = 0 if runner.has_dynamic_rope or runner.is_int8 else runner.memory_budget.max_pass_tokens
    while pending:
        width = len(passages[pending[-1]].tokens)
        batch = [pending.pop() for _ in range(min(len(pending), max(1, max_tokens // width)))]
        tokens = np.zeros((len(batch), width), np.int32)
        batch_sums = []
        for row, index in enumerate(batch):
            length = len(passages[index].tokens)
            tokens[row, :length] = passages[index].tokens
            batch_sums.append(_PassageSums(index, passages[index], row * width + np.arange(length)))
        pooler = _ActivationPooler(batch_sums, slice(0, tokens.size), taps, runner)
        columns, inverse = np.unique(pooler.logit_indexes % width, return_inverse=True)
        logits, _ = runner.run_forward(tokens, replace(pooler.create_hooks(), logits=None), columns)
        pooler.observe_logits(0, logits[pooler.logit_indexes // width, inverse][None])
        pooler.copy_to_host()
        yield from pooler.finish_passages()


def compute_log_normalizers(logits: Tensor) -> Tensor:
    """Return the float32 log-sum-exp of each row of `logits`."""
    # Small chunks keep the temporaries in a CPU's cache. A GPU needs large ones to hide the cost of launching kernels.
    return torch.cat([rows.float().logsumexp(-1) for rows in logits.split(16 if logits.is_cpu else 256)])


class _PassageSums:
    """The running sums of one passage, whose tokens may span several forward passes."""

    def __init__(self, index: int, passage: Passage, path: np.ndarray) -> None:
        self.index, self.passage, self.path = index, passage, path
        start, stop = passage.scored or (1, 1)
        self.logit_nodes, self.targets = path[start - 1 : stop - 1], passage.tokens[start:stop]
        self.traced_nodes = path[slice(*passage.traced or (0, 0))]
        span_nodes = [path[start] for start, _ in passage.spans]
        self.first_node = min([*self.logit_nodes[:1], *self.traced_nodes[:1], *span_nodes])
        self.trace_chunks: list[np.ndarray] = []  # one for each pass
        self.logprobs = np.zeros(stop - start, np.float32)
        self.arrays: dict[str, np.ndarray] = {}

    def build_capture(self, taps: Taps, runner: ModelRunner) -> tuple[int, Capture]:
        span_count = len(self.passage.spans)
        layers = self.arrays.get("layers", np.zeros((span_count, len(taps.layers), 0), np.float32))
        heads = self.arrays.get("heads", np.zeros((span_count, len(taps.heads), 0), np.float32))
        head_count = max(1, runner.architecture.head_count)
        heads = heads.reshape(*heads.shape[:2], head_count, heads.shape[2] // head_count)
        trace = [np.concatenate(self.trace_chunks)] if self.trace_chunks else []
        return self.index, Capture(layers, heads, self.logprobs, *trace)


class _ActivationPooler:
    """Pools the activations of one forward pass in hooks, so that no layer's full output outlives that layer."""

    def __init__(self, batch_sums: list[_PassageSums], nodes: slice, taps: Taps, runner: ModelRunner) -> None:
        self._batch_sums, self._nodes, self._taps, self._runner = list(batch_sums), nodes, taps, runner
        self._partial_sums: dict[str, np.ndarray] = {}  # by kind: a row for each of `_pooled_spans`
        self._head_count = runner.architecture.head_count
        self._pooled: dict[str, dict[int, Tensor]] = {"layers": {}, "heads": {}}
        self._pooled_spans: list[tuple[_PassageSums, int]] = []
        rows = []
        for sums in batch_sums:
            for span_index, (start, stop) in enumerate(sums.passage.spans):
                path = sums.path[start:stop]
                if len(in_pass := path[self._is_in_pass(path)]):
                    rows.append(np.zeros(nodes.stop - nodes.start, np.float32))
                    rows[-1][in_pass - nodes.start] = 1 / (stop - start)
                    self._pooled_spans.append((sums, span_index))
        self._weights = torch.from_numpy(np.array(rows, np.float32).reshape(-1, nodes.stop - nodes.start))
        self._scored = [(sums, self._is_in_pass(sums.logit_nodes)) for sums in batch_sums]
        empty = np.empty(0, int)
        logit_nodes = np.concatenate([empty, *(sums.logit_nodes[in_pass] for sums, in_pass in self._scored)])
        targets = np.concatenate([empty, *(sums.targets[in_pass] for sums, in_pass in self._scored)])
        self.logit_indexes, logit_rows = np.unique(logit_nodes - nodes.start, return_inverse=True)
        # Sorted by row, a chunk of logits serves a slice of the targets, so a GPU never waits for an index.
        self._target_order = np.argsort(logit_rows)
        self._logit_rows = logit_rows[self._target_order]
        self._targets = torch.from_numpy(np.stack([self._logit_rows, targets[self._target_order]])).to(runner.device)
        self._logprob_chunks: list[Tensor] = []
        self._traced_indexes = [
            sums.traced_nodes[self._is_in_pass(sums.traced_nodes)] - nodes.start for sums in batch_sums
        ]
        self._is_tracing = any(map(len, self._traced_indexes))
        self._token_states: dict[int, Tensor] = {}  # by layer
        self._trace = np.empty(0, np.float16)  # of every token of the pass

    def create_hooks(self, min_layer_count: int = 1) -> Hooks:
        return Hooks(
            layers={layer: partial(self._pool_states, "layers", layer) for layer in self._taps.layers},
            heads={layer: partial(self._pool_states, "heads", layer) for layer in self._taps.heads},
            min_layer_count=min_layer_count,
            logits=self.observe_logits,
        )

    def observe_logits(self, start: int, logits: Tensor) -> None:
        """Keep the targets' log-probabilities from `logits`, [1, count, vocabulary], of `logit_indexes[start:]`."""
        if count := logits.shape[1]:
            first, stop = np.searchsorted(self._logit_rows, [start, start + count])
            rows, targets = self._targets[:, first:stop].to(logits.device)
            normalizers = compute_log_normalizers(logits[0])
            self._logprob_chunks.append(logits[0, rows - start, targets].float() - normalizers[rows - start])

    def copy_to_host(self) -> None:
        """Fetch the pooled states, the trace and the log-probabilities."""
        if self._is_tracing:
            self._trace = torch.cat([self._token_states.pop(layer) for layer in self._taps.layers], 1).cpu().numpy()
        for kind, layers in (("layers", self._taps.layers), ("heads", self._taps.heads)):
            if layers:
                states = [self._pooled[kind][layer] for layer in layers]
                if kind == "heads":
                    width = max(state.shape[-1] for state in states)
                    states = [resize_heads(state, self._head_count, width) for state in states]
                self._partial_sums[kind] = torch.stack(states, 1).cpu().numpy()
        if not len(self.logit_indexes):
            return
        logprobs = np.empty(len(self._target_order), np.float32)
        logprobs[self._target_order] = torch.cat(self._logprob_chunks).cpu().numpy()
        boundaries = np.cumsum([in_pass.sum() for _, in_pass in self._scored])[:-1]
        for (sums, in_pass), values in zip(self._scored, np.split(logprobs, boundaries), strict=True):
            sums.logprobs[in_pass] = values

    def finish_passages(self) -> Iterator[tuple[int, Capture]]:
        """Add the fetched states to the sums, and yield (index, capture) for each passage that ends in this pass."""
        for kind, partial_sums in self._partial_sums.items():
            for (sums, span_index), partial_sum in zip(self._pooled_spans, partial_sums, strict=True):
                if kind not in sums.arrays:
                    sums.arrays[kind] = np.zeros((len(sums.passage.spans), *partial_sum.shape), np.float32)
                sums.arrays[kind][span_index] += partial_sum
        for sums, traced_indexes in zip(self._batch_sums, self._traced_indexes, strict=True):
            if len(traced_indexes):
                sums.trace_chunks.append(self._trace[traced_indexes])
            if sums.path[-1] < self._nodes.stop:
                yield sums.build_capture(self._taps, self._runner)

    def _is_in_pass(self, nodes: np.ndarray) -> np.ndarray:
        return (self._nodes.start <= nodes) & (nodes < self._nodes.stop)

    def _pool_states(self, kind: str, layer: int, states: Tensor) -> None:
        self._weights = self._weights.to(states.device)  # a split model's layers are on several GPUs
        self._pooled[kind][layer] = (self._weights @ states.float()).to(self._runner.device)
        if self._is_tracing and kind == "layers":  # without normalization, some models exceed the range of float16
            self._token_states[layer] = rms_norm(states.float(), states.shape[1:]).half().to(self._runner.device)
