"""Token limits that fit a device's memory, and recovery from out-of-memory errors."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latentcode.engine.model_config import count_kv_elements
from latentcode.errors import LatentcodeError

log = logging.getLogger(__name__)
_MIN_PASS_TOKENS, _MAX_PASS_TOKENS = 16, 8192
_CPU_PASS_TOKENS = 512  # small passes stay in the CPU cache; a GPU needs large ones to be saturated
_CPU_KV_BYTES = 6e9


@dataclass
class MemoryBudget:
    """The maximum token counts of a forward pass and of the KV cache."""

    max_pass_tokens: int
    max_kv_tokens: int  # sequences are batched only while their KV caches cannot exceed this

    @classmethod
    def from_model(cls, model: Any) -> "MemoryBudget":
        """Return the budget for `model`, from the free memory of its GPUs or from fixed limits on other devices."""
        config, item_size = model.config.get_text_config(), model.dtype.itemsize
        kv_bytes = count_kv_elements(model) * item_size
        gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        if not gpus:
            return cls(_CPU_PASS_TOKENS * (1 if model.device.type == "cpu" else 4), int(_CPU_KV_BYTES / kv_bytes))
        # A quarter of the free memory goes to a pass's logits and temporaries, and half to the KV cache.
        free_bytes = min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
        pass_tokens = int(free_bytes / 4 / (kv_bytes + item_size * (2 * config.vocab_size + 32 * config.hidden_size)))
        return cls(
            min(max(pass_tokens, _MIN_PASS_TOKENS), _MAX_PASS_TOKENS), int(len(gpus) * free_bytes / 2 / kv_bytes)
        )

    def halve_limits(self) -> None:
        """Halve both limits. Raises `LatentcodeError` if `max_pass_tokens` is already at its minimum."""
        if self.max_pass_tokens <= _MIN_PASS_TOKENS:
            raise LatentcodeError("Out of memory on the smallest pass. Use --device split, or a smaller model.")
        self.max_pass_tokens, self.max_kv_tokens = self.max_pass_tokens // 2, self.max_kv_tokens // 2
        torch.cuda.empty_cache()
        log.warning("The device ran out of memory, so passes now take %d tokens.", self.max_pass_tokens)

    def run_with_retries[In, Out](
        self, compute_rows: Callable[[list[In]], Iterable[tuple[int, Out]]], rows: Sequence[In]
    ) -> Iterator[tuple[int, Out]]:
        """Yield (index, result) from `compute_rows(rows)`. When out of memory, halve the limits and retry the rest."""
        pending = dict(enumerate(rows))
        while indexes := list(pending):
            try:
                for position, result in compute_rows(list(pending.values())):
                    del pending[indexes[position]]
                    yield indexes[position], result
                return
            except torch.OutOfMemoryError:
                pass  # the traceback holds the pass's tensors until this block ends
            self.halve_limits()
