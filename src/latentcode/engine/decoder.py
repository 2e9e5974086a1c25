"""Continuous-batching generation in which each distinct token is computed once.

Sequences with the same prompt start as one branch, with one prefill and one KV cache slot. A branch forks only when its
sequences sample different tokens. A waiting sequence replaces a finished one at the next decode step.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from latentcode.engine.batch_sampling import sample_on_device, sample_on_host
from latentcode.engine.kv_cache import KVCache, create_cache_manager
from latentcode.engine.kv_pool import PooledKVCacheManager, supports_static_decoding
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.ngram_proposer import propose_draft_tokens
from latentcode.engine.prefill_queue import PrefillQueue
from latentcode.engine.requests import CachedPrefix, DecodeRequest, DecodeSequence, Steering

_INTERACTIVE_CHUNK_DIVISOR = (
    8  # of `max_pass_tokens`: 64 tokens on a CPU, which cost about as much as a full decode step
)


class Decoder:
    """Decodes up to `batch_size` sequences at a time on `runner`, with speculative decoding if `speculative`.

    To stream, call `submit_request` and `cancel_sequence` between calls of `run_step`. `run_requests` runs a whole
    list. Prompts are prefilled in order. If `interactive`, they are prefilled in small chunks while other requests
    are in progress, and every second step serves the shortest prompts first.
    """

    def __init__(
        self,
        runner: ModelRunner,
        eos_token_ids: Collection[int],
        batch_size: int = 64,
        speculative: bool = True,
        interactive: bool = False,
    ) -> None:
        self._runner, self._eos_token_ids = runner, set(eos_token_ids)
        runner.compress_weights()
        create_manager = PooledKVCacheManager if supports_static_decoding(runner) else create_cache_manager
        self._kv = create_manager(runner, batch_size)
        self._sample_tokens = sample_on_device if runner.device.type == "cuda" else sample_on_host
        self._branches: list[list[DecodeSequence]] = []  # by slot: the sequences whose tokens are identical so far
        self._waiting = PrefillQueue(runner, self._kv, batch_size)
        self._interactive, self._shortest_first = interactive, False
        self._speculative = speculative and runner.supports_packing  # a recurrent state cannot be rolled back
        self._steerings: list[Steering | None] = []
        self._last_offsets: dict[int, Tensor] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._branches or self._waiting.sequences)

    def submit_request(self, request: DecodeRequest) -> DecodeSequence:
        """Queue `request` and return its sequence.

        Raises:
            ValueError: `prompt` is empty or `max_tokens` is below 1.
            InputError: A steered layer has no attention heads.
        """
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("prompt must not be empty, and max_tokens must be at least 1")
        for layer in request.steering or ():
            self._runner.architecture.get_projection(layer)  # fail this request now, not a whole batch later
        self._waiting.sequences.append(sequence := DecodeSequence(request, np.random.default_rng(request.seed)))
        return sequence

    def cancel_sequence(self, sequence: DecodeSequence) -> None:
        """Finish `sequence` as "cancelled". Its slot is freed at the next step."""
        sequence.finish_reason = sequence.finish_reason or "cancelled"

    @torch.inference_mode()
    def run_step(self) -> list[DecodeSequence]:
        """Run one decode step and admit waiting sequences. Return the sequences that gained a token or finished."""
        self._drop_finished()
        updated = [seq for branch in self._branches for seq in branch]
        if self._branches:
            self._decode_branches()
            self._drop_finished()
        updated += self._admit_waiting()
        self._drop_finished()
        return updated

    def run_requests(self, requests: Iterable[DecodeRequest]) -> Iterator[tuple[int, DecodeSequence]]:
        """Yield (index, sequence) as each of `requests` finishes."""
        indexes = {self.submit_request(request): index for index, request in enumerate(requests)}
        while self.is_busy:
            yield from ((indexes.pop(seq), seq) for seq in self.run_step() if seq.finish_reason and seq in indexes)

    def _decode_branches(self) -> None:
        inputs = [[branch[0].tokens[-1], *self._propose_draft(branch)] for branch in self._branches]
        sequences = (seq for branch in self._branches for seq in branch)
        outputs: dict[int, list[Tensor]] = {layer: [] for seq in sequences for layer in seq.request.trace_layers}
        observers = {layer: chunks.append for layer, chunks in outputs.items()}
        hooks = Hooks(observers, offsets=self._build_offsets(list(map(len, inputs))))
        logits = self._kv.run_decode_step(inputs, hooks)
        states = {layer: torch.cat(chunks).float().cpu().numpy() for layer, chunks in outputs.items()}
        # Each round samples one token of every slot whose draft has been accepted so far.
        row_by_slot = dict(enumerate(accumulate(map(len, inputs[:-1]), initial=0)))
        drafts = [iter(tokens[1:]) for tokens in inputs]
        while row_by_slot:
            sampled = self._sample_tokens(
                logits, list(row_by_slot.values()), [self._branches[slot] for slot in row_by_slot]
            )
            for (slot, row), tokens in zip(list(row_by_slot.items()), sampled, strict=True):
                self._record_trace(self._branches[slot], states, row)
                if self._extend_branch(slot, tokens, next(drafts[slot], None)):
                    self._kv.accept_draft_token(slot)
                    row_by_slot[slot] += 1
                else:
                    del row_by_slot[slot]

    def _propose_draft(self, branch: list[DecodeSequence]) -> list[int]:
        if not self._speculative:
            return []
        max_count = min(seq.request.max_tokens for seq in branch) - len(branch[0].tokens) - 1
        return propose_draft_tokens((*branch[0].request.prompt, *branch[0].tokens), max_count, len(self._branches))

    @staticmethod
    def _record_trace(branch: list[DecodeSequence], states: Mapping[int, np.ndarray], position: int) -> None:
        for seq in (seq for seq in branch if seq.request.trace_layers):
            seq.trace.append(np.stack([states[layer][position] for layer in seq.request.trace_layers]))

    def _admit_waiting(self) -> list[DecodeSequence]:
        """Start the waiting sequences that fit, prefilling about one chunk of prompt tokens per step."""
        first_slot, logits, prefilled_count = len(self._branches), list[Tensor](), 0
        self._shortest_first = self._interactive and not self._shortest_first
        while True:
            running, chunk_size = [seq for branch in self._branches for seq in branch], self._get_chunk_size()
            if self._runner.supports_static_decoding and prefilled_count < chunk_size:
                prefilled_count += self._waiting.prefill_oldest(running, chunk_size)
            group = self._waiting.select_group(running, self._shortest_first)
            if not group or (prefilled_count >= chunk_size and not self._waiting.has_complete_prefill(group[0])):
                break
            token_count, prefill = self._waiting.advance_group(group, chunk_size)
            prefilled_count += token_count
            if prefill:
                for seq in group:
                    seq.prompt_activations = prefill.activations
                self._kv.append_slot(prefill.cached_prefix.kv_cache.state)
                self._branches.append(group)
                logits.append(prefill.logits)
        groups = self._branches[first_slot:]
        sampled = self._sample_tokens(torch.stack(logits), range(len(groups)), groups) if groups else []
        for slot, tokens in enumerate(sampled, start=first_slot):
            self._extend_branch(slot, tokens)
        return [seq for group in groups for seq in group]

    def _get_chunk_size(self) -> int:
        is_shared = self._interactive and (self._branches or self._waiting.has_several_prompts)
        return self._runner.memory_budget.max_pass_tokens // (_INTERACTIVE_CHUNK_DIVISOR if is_shared else 1)

    def _extend_branch(self, slot: int, tokens: list[int], draft_token: int | None = None) -> bool:
        """Append one of `tokens` to each sequence in `slot`, and fork the branch where they differ.

        Return whether any sequence sampled `draft_token`. Those sequences keep the slot.
        """
        sequences = self._branches[slot]
        request, keeps_cache = sequences[0].request, any(seq.request.keep_kv_cache for seq in sequences)
        cached_tokens = request.prompt + tuple(sequences[0].tokens) if keeps_cache else ()
        forks: dict[int, list[DecodeSequence]] = {}
        for seq, token in zip(sequences, tokens, strict=True):
            self._append_token(seq, token)
            if not seq.finish_reason:
                forks.setdefault(token, []).append(seq)
            elif seq.request.keep_kv_cache:
                kv_cache = KVCache(np.array(cached_tokens, np.int32), self._kv.get_state(slot, detached=True))
                seq.cached_prefix = CachedPrefix(kv_cache, request.steering)
        ordered = [forks[token] for token in sorted(forks, key=lambda token: token != draft_token)]
        self._branches[slot], *others = ordered or [[]]
        for fork in others:
            self._kv.append_slot(self._kv.get_state(slot))
            self._branches.append(fork)
        return draft_token in forks

    def _append_token(self, seq: DecodeSequence, token: int) -> None:
        if token in self._eos_token_ids:
            seq.finish_reason = "end"
            return
        seq.tokens.append(token)
        if seq.request.should_stop and seq.request.should_stop(seq.tokens):
            seq.finish_reason = "stop"
        elif len(seq.tokens) == seq.request.max_tokens:
            seq.finish_reason = "length"

    def _drop_finished(self) -> None:
        for slot in reversed(range(len(self._branches))):
            self._branches[slot] = [seq for seq in self._branches[slot] if not seq.finish_reason]
            if not self._branches[slot]:
                self._kv.remove_slot(slot)
                self._branches[slot] = self._branches[-1]
                self._branches.pop()

    def _build_offsets(self, counts: list[int]) -> dict[int, Tensor]:
        """Return the steering offsets by layer, with `counts[slot]` rows for each slot. Unsteered slots get zeros."""
        steerings = [branch[0].request.steering for branch in self._branches]
        if list(map(id, steerings)) != list(map(id, self._steerings)):  # the slots rarely change between steps
            self._steerings, self._last_offsets = steerings, {}
            for slot, steering in enumerate(steerings):
                for layer, offset in (steering or {}).items():
                    if layer not in self._last_offsets:
                        self._last_offsets[layer] = offset.new_zeros(len(steerings), len(offset))
                    self._last_offsets[layer][slot] = offset
        slots = np.repeat(np.arange(len(counts)), counts).tolist()
        has_drafts = len(slots) > len(counts)
        return {layer: offsets[slots] if has_drafts else offsets for layer, offsets in self._last_offsets.items()}
