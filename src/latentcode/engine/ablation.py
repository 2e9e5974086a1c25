"""Measure how zeroing an attention head changes a model's preference between two completions.

The margin is the chosen completion's mean log-probability per token minus the rejected one's. A head is zeroed only at
the completions' positions, so an ablation recomputes neither the prompt nor the layers below the head.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from latentcode.engine.attention import KVTensors, create_additive_mask
from latentcode.engine.capture import compute_log_normalizers
from latentcode.engine.engine import Engine
from latentcode.engine.kv_cache import BatchedKVCacheManager
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.passages import Passage
from latentcode.engine.trie import Trie
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.runner import Job

Gates = dict[int, Tensor]  # by layer: [copies, gated tokens, heads]


class Head(NamedTuple):
    """An attention head. Layers count from 1, and heads from 0."""

    layer: int
    head_index: int


@dataclass(frozen=True, eq=False)
class PreferencePair:
    """Two passages whose scored spans are completions of one prompt."""

    chosen: Passage
    rejected: Passage

    def get_completions(self) -> Iterator[tuple[np.ndarray, int, float]]:
        """Yield each passage's tokens, the start of its completion, and the weight of its log-probabilities."""
        for sign, passage in ((1, self.chosen), (-1, self.rejected)):
            start, stop = passage.scored or (0, 0)
            yield passage.tokens[:stop], start, sign / (stop - start)


class AblationEstimates(NamedTuple):
    """First-order estimates of every ablation. Both arrays are [pairs, layers with heads, heads]."""

    estimates: np.ndarray  # of the change in the margin
    sums_of_squares: np.ndarray  # of an estimate's per-token terms: large where those terms cancel


def estimate_ablations(engine: Engine, pairs: Sequence[PreferencePair]) -> AblationEstimates:
    """Estimate the effect of ablating each head of `engine` on each of `pairs`, with one backward pass per pair."""

    def estimate_pair(pair: PreferencePair) -> list[Any]:
        architecture, evaluator = engine.model_runner.architecture, _create_evaluator(engine.model_runner, pair)
        shape = len(architecture.projections), 1, evaluator.token_count, architecture.head_count
        gates = torch.ones(shape, device=engine.device, requires_grad=True)
        margin = evaluator.compute_margins(dict(zip(architecture.projections, gates, strict=True)))
        token_terms = -torch.autograd.grad(margin.sum(), gates)[0][:, 0]
        return [token_terms.sum(1).tolist(), token_terms.square().sum(1).tolist()]

    get_key = partial(_compute_cache_key, engine.identity, "screen")
    job = Job[PreferencePair, Any]("Screening", get_key, lambda rows: enumerate(map(estimate_pair, rows)), get_group=id)
    return AblationEstimates(*np.array(job.run(pairs)).swapaxes(0, 1))


def compute_ablations(engine: Engine, pairs: Sequence[PreferencePair], heads: Sequence[Head]) -> np.ndarray:
    """Return the exact change in the margin of each of `pairs` when each of `heads` is zeroed, as [pairs, heads]."""

    def ablate_rows(rows: list[tuple[PreferencePair, Head]]) -> Iterator[tuple[int, float]]:
        for pair, group in groupby(range(len(rows)), lambda row: rows[row][0]):
            runner, pending = engine.model_runner, sorted(group, key=lambda row: rows[row][1])
            evaluator = _create_evaluator(runner, pair)
            shape = evaluator.token_count, runner.architecture.head_count
            baseline = evaluator.compute_margins({}).item()
            for start in range(0, len(pending), evaluator.max_copies):
                batch, gates = pending[start : start + evaluator.max_copies], Gates()
                for copy, (layer, head_index) in enumerate(rows[row][1] for row in batch):
                    gates.setdefault(layer, torch.ones(len(batch), *shape, device=engine.device))[
                        copy, :, head_index
                    ] = 0
                yield from zip(batch, (evaluator.compute_margins(gates) - baseline).tolist(), strict=True)

    def ablate_with_retries(rows: list[tuple[PreferencePair, Head]]) -> Iterator[tuple[int, float]]:
        return engine.model_runner.memory_budget.run_with_retries(ablate_rows, rows)

    identity = engine.identity
    job = Job[tuple[PreferencePair, Head], float](
        "Ablating",
        lambda row: _compute_cache_key(identity, row[1], row[0]),
        ablate_with_retries,
        get_group=itemgetter(0),
    )
    return np.array(job.run([(pair, head) for pair in pairs for head in heads])).reshape(len(pairs), len(heads))


def _compute_cache_key(identity: str, ablation: Head | str, pair: PreferencePair) -> str:
    parts = [part for tokens, start, _ in pair.get_completions() for part in (tokens.tobytes(), start)]
    return compute_digest("knockout", identity, *parts, ablation)


class _MarginEvaluator(Protocol):
    max_copies: int
    token_count: int  # the tokens that have gates

    def compute_margins(self, gates: Gates) -> Tensor:
        """Return the margin under each copy of `gates`."""


def _create_evaluator(runner: ModelRunner, pair: PreferencePair) -> _MarginEvaluator:
    can_pack = runner.supports_packing and len({start for _, start, _ in pair.get_completions()}) == 1
    return _PackedEvaluator(runner, pair) if can_pack else _UnpackedEvaluator(runner, pair)


def _compute_logprobs(logits: Tensor, rows: np.ndarray, targets: np.ndarray) -> Tensor:
    return logits[rows, targets].float() - compute_log_normalizers(logits)[rows]


class _UnpackedEvaluator:
    """For models that do not support packing: one full forward pass per completion."""

    max_copies = 1

    def __init__(self, runner: ModelRunner, pair: PreferencePair) -> None:
        self._runner, self._pair = runner, pair
        self.token_count = sum(len(tokens) - start for tokens, start, _ in pair.get_completions())

    def compute_margins(self, gates: Gates) -> Tensor:
        terms, stop = [], 0
        for tokens, start, weight in self._pair.get_completions():
            positions = slice(stop, stop := stop + len(tokens) - start)
            padded = {layer: pad(gate[0, positions], (0, 0, start, 0), value=1) for layer, gate in gates.items()}
            logits, _ = self._runner.run_forward(tokens[None], Hooks(gates=padded), np.arange(start, len(tokens)) - 1)
            terms.append(weight * _compute_logprobs(logits[0], np.arange(len(tokens) - start), tokens[start:]).sum())
        return torch.stack(terms).sum()[None]


class _PackedEvaluator:
    """Prefills the prompt once. The completions share their prefix, and run in one copy per ablation."""

    def __init__(self, runner: ModelRunner, pair: PreferencePair) -> None:
        completions = list(pair.get_completions())
        self._runner, self._start = runner, completions[0][1]
        prompt = completions[0][0][: self._start]
        self._prompt_kv = BatchedKVCacheManager(runner, 1).prefill_prompt(prompt, None, Hooks())[0].state
        # A completion's first token is predicted from the unablated prompt, and its last token predicts nothing.
        self._trie = Trie([tokens[self._start : max(len(tokens) - 1, self._start + 1)] for tokens, _, _ in completions])
        targets = [tokens[self._start + 1 :] for tokens, _, _ in completions]
        self._targets = np.concatenate(targets)
        self._nodes = np.concatenate([path[: len(ids)] for path, ids in zip(self._trie.paths, targets, strict=True)])
        weights = np.repeat([weight for _, _, weight in completions], list(map(len, targets)))
        self._weights = torch.tensor(weights, dtype=torch.float32, device=runner.device)
        self._outputs: dict[int, Tensor] = {}  # by layer, without ablation
        self.token_count = len(self._trie)
        self.max_copies = max(1, runner.memory_budget.max_pass_tokens // self.token_count)

    def compute_margins(self, gates: Gates) -> Tensor:
        copy_count, token_count = len(next(iter(gates.values()), [None])), self.token_count
        skipped = min(gates, default=1) - 1 if self._outputs and self._runner.can_skip_layers else 0
        cached_layers = () if gates else range(1, len(self._runner.architecture.blocks))
        hooks = Hooks(
            layers={layer: partial(self._outputs.__setitem__, layer) for layer in cached_layers},
            gates={layer: gate.flatten(0, 1) for layer, gate in gates.items()},
            resume=(skipped, self._outputs[skipped].repeat(copy_count, 1)) if skipped else None,
        )
        logits, _ = self._runner.run_forward(
            np.tile(self._trie.tokens, copy_count)[None],
            hooks,
            np.arange(copy_count * token_count),
            _CopiesLayout(self._trie, self._prompt_kv[skipped:]),
            position_ids=np.tile(self._start + self._trie.depths, copy_count)[None],
        )
        rows = (token_count * np.arange(copy_count)[:, None] + self._nodes).ravel()
        logprobs = _compute_logprobs(logits[0], rows, np.tile(self._targets, copy_count))
        return logprobs.view(copy_count, -1) @ self._weights


class _CopiesLayout:
    """Concatenated copies of one trie. A node attends to the prompt and to its ancestors in its own copy."""

    def __init__(self, trie: Trie, prompt_kv: KVTensors) -> None:
        self._prompt_kv, self._node_count = iter(prompt_kv), len(trie)
        nodes, prompt_length = np.arange(len(trie)), prompt_kv[0][0].shape[1]
        ancestors = (nodes <= nodes[:, None]) & (nodes[:, None] <= trie.last_descendant)
        self._visible = np.hstack([np.ones((len(trie), prompt_length), bool), ancestors])
        self._distance = trie.depths[:, None] - np.concatenate([np.arange(-prompt_length, 0), trie.depths])

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        query, key, value = (part.unflatten(1, (-1, self._node_count)).transpose(0, 1) for part in (query, key, value))
        key, value = (
            torch.cat([prompt_kv.expand(len(current), *prompt_kv.shape), current], 2)
            for prompt_kv, current in zip(next(self._prompt_kv), (key, value), strict=True)
        )
        mask = create_additive_mask(self._visible & (self._distance < (window or np.inf)), query)
        attended = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale, enable_gqa=True)
        return attended.transpose(1, 2).flatten(0, 1)
