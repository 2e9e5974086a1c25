"""Generation with a model in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcode.backends.base import Completion, GenerationRequest, Sampling, StopReason
from latentcode.engine.engine import Engine
from latentcode.engine.passages import Capture, Passage, Taps, create_last_token_passage
from latentcode.jobs.digest import compute_digest
from latentcode.languages.code_blocks import ends_inside_string
from latentcode.languages.prompts import get_opening_fence

if TYPE_CHECKING:
    from torch import Tensor

    from latentcode.backends.prompt_probe import PromptProbe
    from latentcode.engine.requests import DecodeRequest, Steering

_STOP_REASONS: dict[str | None, StopReason] = {"end": "end", "stop": "fence", "length": "cut off"}


@dataclass(frozen=True)
class LocalAuthor:
    """The `GenerationBackend` of `engine`, which decodes up to `batch_size` sequences at a time.

    Unless thinking is enabled, each completion is prefilled with an opening code fence and stops at the closing one.
    `steering` applies to the prompts that `prompt_probe` selects, or without one to every prompt.
    """

    engine: Engine
    batch_size: int = 64
    cache_prompt_activations: bool = False  # store every layer's capture of `encode_prompt`, taken from the prefill
    steering: "Steering | None" = None
    prompt_probe: "PromptProbe | None" = None

    @property
    def name(self) -> str:
        return self.engine.checkpoint.short_name

    @property
    def identity(self) -> str:
        offsets = [offset.cpu().numpy().tobytes() for _, offset in sorted((self.steering or {}).items())]
        probe = [self.prompt_probe.model_dump_json()] if self.prompt_probe else []
        return compute_digest(self.engine.identity, sorted(self.steering or ()), *offsets, *probe)

    @cached_property
    def eos_token_ids(self) -> set[int]:
        ids = self.engine.model_runner.model.generation_config.eos_token_id
        return {*(ids if isinstance(ids, list) else [ids]), self.engine.chat.tokenizer.eos_token_id} - {None}

    @property
    def device_steering(self) -> "Steering | None":
        """A copy of `steering` on the model's device."""
        return {layer: offset.to(self.engine.device) for layer, offset in (self.steering or {}).items()} or None

    def select_steered_prompts(self, prompts: Sequence[str], *, use_cache: bool = True) -> list[bool]:
        """Return whether `steering` applies to each of `prompts`. `use_cache` enables the activation cache."""
        if self.steering and self.prompt_probe:
            return self.prompt_probe.select_prompts(self.engine, prompts, use_cache=use_cache)
        return [bool(self.steering)] * len(prompts)

    def route_prompts(self, prompts: Sequence[str]) -> Iterator[tuple["LocalAuthor", list[int]]]:
        """Yield an unsteered and a steered backend without a probe, each with its indexes in `prompts`, if any."""
        flags = self.select_steered_prompts(prompts)
        for steer in sorted(set(flags)):
            backend = replace(self, steering=self.steering if steer else None, prompt_probe=None)
            yield backend, [index for index, flag in enumerate(flags) if flag == steer]

    def encode_prompt(self, prompt: str, thinking: bool) -> Passage:
        """Return the tokens that the model continues for `prompt`, with the last one as the span."""
        encoded = self.engine.chat.encode(prompt, "" if thinking else get_opening_fence(prompt), thinking)
        return create_last_token_passage(encoded.tokens)

    def build_request(
        self, prompt: tuple[int, ...], sampling: Sampling, seed: int, **options: Any
    ) -> "DecodeRequest | None":
        """Return the decoder's request for the token ids `prompt`, or None if they fill the context.

        `sampling.max_tokens` is limited to the remaining context. `options` are further fields of `DecodeRequest`.
        """
        from latentcode.engine.requests import DecodeRequest

        if (max_tokens := min(sampling.max_tokens, self.engine.context_length - len(prompt))) < 1:
            return None
        return DecodeRequest(prompt, max_tokens, sampling.temperature, sampling.top_p, seed, **options)

    def generate_completions(
        self, requests: Sequence[GenerationRequest], sampling: Sampling
    ) -> Iterator[tuple[int, Completion]]:
        """Yield (index in `requests`, completion) as each finishes. Out-of-memory errors retry in smaller batches."""
        for backend, indexes in self.route_prompts([request.prompt for request in requests]):
            decode, batch = partial(backend._decode_requests, sampling), [requests[index] for index in indexes]
            for position, completion in self.engine.model_runner.memory_budget.run_with_retries(decode, batch):
                yield indexes[position], completion

    def compute_logits(self, prompt: str) -> "Tensor":
        """Return the next-token logits after the user turn `prompt`, steered as its reply is, in float32 on the CPU."""
        from latentcode.engine.kv_cache import create_cache_manager
        from latentcode.engine.model_runner import Hooks

        offsets = self.device_steering if self.select_steered_prompts([prompt])[0] else None
        tokens, hooks = self.engine.chat.encode(prompt).tokens, Hooks(offsets=offsets or {})
        return create_cache_manager(self.engine.model_runner, 1).prefill_prompt(tokens, None, hooks)[1].float().cpu()

    def _decode_requests(
        self, sampling: Sampling, requests: Sequence[GenerationRequest]
    ) -> Iterator[tuple[int, Completion]]:
        from latentcode.engine.decoder import Decoder  # cached completions need no transformers

        engine, thinking = self.engine, sampling.thinking
        encode = cache(lambda prompt: tuple(self.encode_prompt(prompt, thinking).tokens.tolist()))
        # Steered activations must not be cached under the unsteered model's identity.
        taps = engine.all_layer_taps if self.cache_prompt_activations and not self.steering else Taps()
        should_stop = None if thinking else self.is_fence_closed
        options = {"should_stop": should_stop, "steering": self.device_steering, "prompt_layers": taps.layers}
        decode_requests = {}
        for index, request in enumerate(requests):
            if decode_request := self.build_request(encode(request.prompt), sampling, request.seed, **options):
                decode_requests[index] = decode_request
            else:
                yield index, Completion("", "prompt too long", 0)

        indices, decoder = list(decode_requests), Decoder(engine.model_runner, self.eos_token_ids, self.batch_size)
        for position, sequence in decoder.run_requests(decode_requests.values()):
            if (activations := sequence.prompt_activations) is not None:
                capture = Capture(activations[None], np.zeros((1, 0, 1, 0), np.float32), np.zeros(0, np.float32))
                passage = create_last_token_passage(np.array(sequence.request.prompt))
                engine.create_capture_job(taps).cache_result(passage, capture)
            text = self.decode_reply(requests[indices[position]].prompt, thinking, sequence.tokens)
            yield indices[position], Completion(text, _STOP_REASONS[sequence.finish_reason], len(sequence.tokens))

    def decode_reply(self, prompt: str, thinking: bool, tokens: list[int]) -> str:
        """Return the text of the `tokens` generated for `prompt`, after the prefilled fence or thinking tag, if any."""
        thinking_tag = "<think>\n" if self.engine.chat.opens_thinking_block(thinking) else ""
        return (thinking_tag or ("" if thinking else get_opening_fence(prompt))) + self.engine.chat.decode(tokens)

    def is_fence_closed(self, tokens: list[int]) -> bool:
        """Return whether the last of `tokens`, which follow an opening fence, completes the closing one."""
        if "`" not in self.engine.chat.decode(tokens[-1:]):
            return False
        code, fence, _ = ("\n" + self.engine.chat.decode(tokens)).rpartition("\n```")
        return bool(fence) and not ends_inside_string(code)
