"""Generation with vLLM. It pins an older torch than latentcode needs, so it runs in another interpreter, over pipes."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from latentcode.backends.base import Completion, GenerationRequest, Sampling, StopReason
from latentcode.backends.local import LocalAuthor
from latentcode.engine.engine import Engine
from latentcode.errors import InputError, LatentcodeError
from latentcode.jobs.digest import compute_digest
from latentcode.settings import SPLIT_DEVICE

_WORKER_PATH = Path(__file__).with_name("vllm_worker.py")
_CLOSING_FENCE = "\n```"
_DTYPES = ("float32", "bfloat16", "float16")
_MAX_TEMPERATURE = 2
_EXIT_TIMEOUT_SECONDS = 30
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",  # the checkpoint is already on disk
    "VLLM_HOST_IP": "127.0.0.1",  # otherwise vLLM finds its address by connecting to a public DNS server
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine ends with the worker
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


@dataclass
class _Sequence:
    prompt: list[int]
    seed: int
    max_tokens: int
    tokens: list[int] = field(default_factory=list)


class VLLMBackend:
    """The `GenerationBackend` that runs a model in vLLM, with the prompts and stop rule of `LocalAuthor`.

    vLLM starts for each call of `generate_completions`, and releases its GPUs when that call ends.

    Args:
        python: The interpreter of an environment that has vLLM.
        model: A hub name or a directory.
        device: "cuda", "cuda:N", or "split" for tensor parallelism over all GPUs.
        dtype: "float32", "bfloat16" or "float16". By default, vLLM chooses.
        revision: The hub revision.

    Raises:
        InputError: `python` has no vLLM, the model is not found, or `device` or `dtype` is not one of these.
    """

    engine = steering = None

    def __init__(
        self,
        python: str | os.PathLike[str],
        model: str,
        *,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
    ) -> None:
        kind, _, index = (device or "cuda").partition(":")
        if device != SPLIT_DEVICE and (kind != "cuda" or (index and not index.isdecimal())):
            raise InputError(f"With vLLM, device must be cuda, cuda:N or {SPLIT_DEVICE}, got {device!r}.")
        if dtype not in (None, *_DTYPES):
            raise InputError(f"With vLLM, dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}.")
        self._python, self._version = python, _get_vllm_version(python)
        self._local = LocalAuthor(Engine(model, revision=revision))  # for its tokenizer; it never loads weights
        self._options = {
            "dtype": dtype or "auto",
            "device_ids": [int(index)] if index else None,
            "use_all_gpus": device == SPLIT_DEVICE,
        }

    @property
    def name(self) -> str:
        return self._local.name

    @property
    def identity(self) -> str:
        return compute_digest("vllm", self._version, self._local.engine.checkpoint.identity, self._options["dtype"])

    def generate_completions(
        self, requests: Sequence[GenerationRequest], sampling: Sampling
    ) -> Iterator[tuple[int, Completion]]:
        """Yield (index in `requests`, completion) as each finishes.

        Raises `InputError` if vLLM does not accept `sampling`, and `LatentcodeError` if it fails.
        """
        if sampling.temperature > _MAX_TEMPERATURE:
            raise InputError(f"With vLLM, temperature must be in [0, {_MAX_TEMPERATURE}], got {sampling.temperature}.")
        engine, pending = self._local.engine, dict[int, _Sequence]()
        encode = cache(lambda prompt: self._local.encode_prompt(prompt, sampling.thinking).tokens.tolist())
        for index, request in enumerate(requests):
            prompt = encode(request.prompt)
            if (max_tokens := min(sampling.max_tokens, engine.context_length - len(prompt))) < 1:
                yield index, Completion("", "prompt too long", 0)
            else:
                pending[index] = _Sequence(prompt, request.seed, max_tokens)
        if not pending:
            return
        with _start_worker(self._python) as worker:
            worker.send_message(
                self._build_arguments(max(len(seq.prompt) + seq.max_tokens for seq in pending.values()))
            )
            while pending:  # a sequence continues in another round if its fence was inside a string literal
                worker.send_message([_build_request(index, seq, sampling) for index, seq in pending.items()])
                for _ in range(len(pending)):
                    index, *result = worker.receive_message()
                    if stopped := self._extend_sequence(pending[index], sampling.thinking, *result):
                        tokens = pending.pop(index).tokens
                        text = self._local.decode_reply(requests[index].prompt, sampling.thinking, tokens)
                        yield index, Completion(text, stopped, len(tokens))

    def _build_arguments(self, max_length: int) -> dict[str, Any]:
        engine = self._local.engine
        # vLLM's own Qwen3 silently drops the bias of the attention's output, which holds exported steering vectors.
        has_output_bias = engine.config.model_type.startswith("qwen3") and getattr(
            engine.config, "attention_bias", False
        )
        return self._options | {
            "model": str(engine.checkpoint.directory),
            "model_impl": "transformers" if has_output_bias else "auto",
            "load_format": "safetensors",
            "trust_remote_code": False,
            "max_model_len": max_length,
            "disable_log_stats": True,
        }

    def _extend_sequence(
        self, seq: _Sequence, thinking: bool, tokens: list[int], finish_reason: str, stop_reason: int | str | None
    ) -> StopReason | None:
        """Append `tokens` to `seq`, up to the closing fence. Return why `seq` stopped, or None if it continues."""
        if finish_reason not in ("stop", "length"):
            raise LatentcodeError(f"vLLM ended a request with finish_reason {finish_reason!r}. Run the command again.")
        ends_with_eos = finish_reason == "stop" and stop_reason != _CLOSING_FENCE
        for token in tokens[:-1] if ends_with_eos else tokens:
            seq.tokens.append(token)
            if not thinking and self._local.is_fence_closed(seq.tokens):
                return "fence"
        if ends_with_eos:
            return "end"
        return "cut off" if finish_reason == "length" or len(seq.tokens) == seq.max_tokens else None


def _build_request(index: int, seq: _Sequence, sampling: Sampling) -> dict[str, Any]:
    parameters = {
        "temperature": float(sampling.temperature),
        "top_p": float(sampling.top_p),
        "max_tokens": int(seq.max_tokens) - len(seq.tokens),
        "seed": seq.seed + len(seq.tokens),  # a continuation must not repeat its first round's random numbers
        "stop": [] if sampling.thinking else [_CLOSING_FENCE],
    }
    return {"index": index, "prompt": seq.prompt + seq.tokens, "sampling": parameters}


def _get_vllm_version(python: str | os.PathLike[str]) -> str:
    command = [python, "-I", "-c", "from importlib.metadata import version; print(version('vllm'))"]
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise InputError(
            f"{python} is not a Python interpreter that has vLLM. Run `python3.14 -m venv vllm-env && "
            "vllm-env/bin/pip install vllm`, then use --vllm vllm-env/bin/python."
        ) from None


@dataclass(frozen=True)
class _Worker:
    process: subprocess.Popen[str]

    def send_message(self, message: Any) -> None:
        with suppress(BrokenPipeError):  # `receive_message` reports the exit
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def receive_message(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()).endswith("\n"):
            raise LatentcodeError(f"vLLM exited with status {self.process.wait()}. Its log, above, has the cause.")
        return json.loads(line)


@contextmanager
def _start_worker(python: str | os.PathLike[str]) -> Iterator[_Worker]:
    """Yield a worker, and wait for it to exit when the block ends, so that its GPU memory is free."""
    # vLLM compiles kernels with the tools that its environment installs.
    search_path = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
    environment = {"VLLM_LOGGING_LEVEL": "WARNING", **os.environ, **_ENVIRONMENT, "PATH": search_path}
    pipe = subprocess.PIPE
    process = subprocess.Popen([python, "-I", _WORKER_PATH], stdin=pipe, stdout=pipe, text=True, env=environment)
    try:
        yield _Worker(process)
    except BaseException:
        process.terminate()
        raise
    finally:
        try:
            process.communicate(timeout=_EXIT_TIMEOUT_SECONDS)  # the end of its input ends the worker
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
