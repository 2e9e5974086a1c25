"""The sequences that wait to be decoded, and the order in which their prompts are prefilled."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import dropwhile, takewhile

from latentcode.engine.kv_cache import KVCacheManager
from latentcode.engine.model_runner import ModelRunner
from latentcode.engine.prefill import Prefill, prefill_batch, prefill_chunk
from latentcode.engine.requests import DecodeSequence


class PrefillQueue:
    """Prefills waiting sequences chunk by chunk, while they fit in `batch_size` slots and in the memory budget."""

    def __init__(self, runner: ModelRunner, manager: KVCacheManager, batch_size: int) -> None:
        self._runner, self._manager, self._batch_size = runner, manager, batch_size
        self.sequences: deque[DecodeSequence] = deque()  # oldest first
        self._prefills: dict[DecodeSequence, Prefill] = {}  # of the waiting sequences that have started
        self._last_prefill: Prefill | None = None

    @property
    def has_several_prompts(self) -> bool:
        return any(seq.request.prompt != self.sequences[0].request.prompt for seq in self.sequences)

    def select_group(self, running: Sequence[DecodeSequence], shortest_first: bool) -> list[DecodeSequence]:
        """Return the next sequences that share a prefill and fit beside `running`.

        They are the oldest or, if `shortest_first`, those with the fewest tokens left to prefill. A slot and memory
        stay reserved for the oldest, so newer sequences cannot starve it.
        """
        while self.sequences and self.sequences[0].finish_reason:
            self.sequences.popleft()
        self._prefills = {seq: prefill for seq, prefill in self._prefills.items() if not seq.finish_reason}
        if not self.sequences:
            return []
        oldest = self.sequences[0]
        if shortest_first:
            shortest = min((seq for seq in self.sequences if not seq.finish_reason), key=self._count_remaining_tokens)
            if group := self._collect_group(shortest, [*running, oldest, *self._prefills]):
                return group
        if group := self._collect_group(oldest, [*running, *self._prefills]):
            return group
        if running:
            return []
        self._prefills = {seq: prefill for seq, prefill in self._prefills.items() if seq is oldest}
        return [oldest]  # alone, a sequence may exceed the budget

    def prefill_oldest(self, running: Sequence[DecodeSequence], max_tokens: int) -> int:
        """Prefill together the oldest prompts that fit beside `running` and in `max_tokens`. Return their token count.

        Nothing is prefilled unless there are several, and no waiting sequence has started.
        """
        leaders, reserved, token_count = list[DecodeSequence](), list(running), 0
        for seq in () if self._prefills else (seq for seq in self.sequences if not seq.finish_reason):
            if seq in reserved:
                continue
            request, first = seq.request, (leaders[0] if leaders else seq).request
            is_compatible = request.steering is first.steering and request.prompt_layers == first.prompt_layers
            if request.cached_prefix or not is_compatible or token_count + len(request.prompt) > max_tokens:
                break
            if not (group := self._collect_group(seq, reserved)):
                break
            leaders.append(seq)
            reserved += group
            token_count += len(request.prompt)
        if len(leaders) < 2:
            return 0
        self._prefills = dict(zip(leaders, prefill_batch(self._runner, [seq.request for seq in leaders]), strict=True))
        return token_count

    def has_complete_prefill(self, seq: DecodeSequence) -> bool:
        return seq in self._prefills and self._prefills[seq].is_complete_for(seq.request)

    def advance_group(self, group: list[DecodeSequence], max_tokens: int) -> tuple[int, Prefill | None]:
        """Prefill up to `max_tokens` of the prompt of `group`, and return the number of tokens prefilled.

        Also return the prefill if it is complete, in which case `group` leaves the queue.
        """
        request, token_count = group[0].request, 0
        earlier = [prefill for prefill in (self._prefills.pop(group[0], None), self._last_prefill) if prefill]
        if not (prefill := next((prefill for prefill in earlier if prefill.is_complete_for(request)), None)):
            prefill = prefill_chunk(self._runner, self._manager, request, earlier, max_tokens)
            token_count = prefill.new_token_count
        self._last_prefill = prefill
        if not prefill.is_complete_for(request):
            self._prefills[group[0]] = prefill
            return token_count, None
        for seq in self._iterate_siblings(group[0]):
            if seq not in group:  # it did not fit yet, and another prompt may be prefilled before it does
                self._prefills[seq] = prefill
                break
        for seq in group:
            self.sequences.remove(seq)
            self._prefills.pop(seq, None)
        return token_count, prefill

    def _count_remaining_tokens(self, seq: DecodeSequence) -> int:
        prefix = self._prefills[seq].cached_prefix if seq in self._prefills else seq.request.cached_prefix
        return len(seq.request.prompt) - (len(prefix.kv_cache.tokens) if prefix else 0)

    def _iterate_siblings(self, first: DecodeSequence) -> Iterator[DecodeSequence]:
        """Yield `first` and the sequences directly behind it that share its prefill."""
        following = (seq for seq in dropwhile(lambda seq: seq is not first, self.sequences) if not seq.finish_reason)
        return takewhile(lambda seq: seq.request.shares_prefill_with(first.request), following)

    def _collect_group(self, first: DecodeSequence, reserved: list[DecodeSequence]) -> list[DecodeSequence]:
        """Return the siblings of `first` that fit beside `reserved`. Each needs its own memory, as any may fork."""
        lengths, group = {seq: _get_max_length(seq) for seq in reserved}, []
        for seq in self._iterate_siblings(first):
            lengths[seq] = _get_max_length(seq)
            if len(lengths) > self._batch_size:
                break
            if self._manager.count_reserved_tokens(list(lengths.values())) > self._runner.memory_budget.max_kv_tokens:
                break
            group.append(seq)
        return group


def _get_max_length(seq: DecodeSequence) -> int:
    return len(seq.request.prompt) + seq.request.max_tokens
