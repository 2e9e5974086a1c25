"""An engine for a model that the caller has loaded, and may go on using or training."""

import copy
import hashlib
import logging
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from latentcode.engine.checkpoint import Checkpoint
from latentcode.engine.engine import Engine
from latentcode.engine.model_runner import ModelRunner
from latentcode.errors import ArgumentTypeError, InputError
from latentcode.jobs.digest import compute_digest, compute_software_digest

log = logging.getLogger(__name__)
_CHECKSUM_COLUMNS = 1021  # a prime, so that a row or column of a weight matrix spreads over all of them
_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ADAPTER_ATTRIBUTES = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")  # of PEFT's layers


@dataclass(frozen=True, eq=False)
class _ModelState(Checkpoint):
    """Stands for a checkpoint: the state of `model` when its weights had `checksum`."""

    model: Any
    checksum: str
    tokenizer_digest: str

    @cached_property
    def identity(self) -> str:
        software = compute_software_digest("torch", "transformers", "tokenizers")
        return compute_digest("loaded model", software, self.checksum, self.tokenizer_digest)

    @property
    def short_name(self) -> str:
        return self.name if self.revision else Path(self.name).name

    @cached_property
    def weights_digest(self) -> str:
        """That of the files in `directory` while the weights equal theirs, so that their probes are accepted."""
        return super().weights_digest if self._equals_files() else self.checksum

    def _equals_files(self) -> bool:
        if not any(self.directory.glob("*.safetensors")) or getattr(self.model, "is_quantized", False):
            return False
        try:  # in the checkpoint's own dtype, the weights are only mapped into memory
            saved = AutoModelForCausalLM.from_pretrained(self.directory, dtype="auto", trust_remote_code=False)
        except (OSError, ValueError, RuntimeError):
            return False
        expected, actual = saved.state_dict(), self.model.state_dict()
        return expected.keys() == actual.keys() and all(
            torch.equal(expected[name].to(tensor), tensor) for name, tensor in actual.items()
        )


class LoadedEngine(Engine):
    """What `Engine(model, tokenizer)` returns. It runs a copy of the model's modules that shares their weights.

    The weights are checksummed whenever work starts, so results and cache keys follow any change to them.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: str | None) -> None:
        model = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
        if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
            raise ArgumentTypeError(
                "model must be a hub name, a directory or a model from AutoModelForCausalLM, "
                f"got {type(model).__name__}."
            )
        if not (isinstance(tokenizer, PreTrainedTokenizerBase) and tokenizer.is_fast):
            raise ArgumentTypeError(
                f"tokenizer must be the loaded model's fast tokenizer, got {type(tokenizer).__name__}. "
                "Call Engine(model, tokenizer)."
            )
        if names := [name for name, value in options.items() if value is not None]:
            raise InputError(f"{names[0]} does not apply to a loaded model, which is used as it is. Omit it.")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InputError("model has weights that are offloaded or not loaded. Load all of them onto a device.")
        self._model, self._tokenizer = model, copy.deepcopy(tokenizer)  # encoding resets its padding and truncation
        self._requested_device = self._requested_dtype = None
        vocabulary = self._tokenizer.backend_tokenizer.to_str()
        self._tokenizer_digest = compute_digest(vocabulary, tokenizer.chat_template, str(tokenizer.special_tokens_map))
        self._state: _ModelState | None = None
        self._runner: ModelRunner | None = None

    @property
    def checkpoint(self) -> Checkpoint:  # type: ignore[override]
        checksum = _compute_model_checksum(self._model)
        if self._state is None or self._state.checksum != checksum:
            name, directory, revision = _locate_source(self._model)
            self._state = _ModelState(name, directory, revision, self._model, checksum, self._tokenizer_digest)
            self._runner = None
        return self._state

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def dtype(self) -> torch.dtype:
        return self._model.dtype

    @property
    def identity(self) -> str:
        return self.checkpoint.identity

    @property
    def local_identity(self) -> str:
        return self.identity

    @property
    def model_runner(self) -> ModelRunner:
        _ = self.checkpoint  # drops a runner whose weights are out of date
        self._runner = self._runner or ModelRunner(_copy_modules(self._model))
        return self._runner

    def unload_weights(self) -> None:
        """Free the engine's copy. The caller's model stays loaded."""
        self._runner = None

    def select_dtype(self, dtype: str | None) -> Engine:
        """Return this engine, whatever `dtype` is."""
        return self

    def load_pretrained(self, auto_class: str, **options: Any) -> Any:
        """Return a copy of the configuration, the tokenizer or the model, by `auto_class`. `options` are unused."""
        if auto_class.startswith("AutoModel"):
            return _copy_modules(self._model)
        return self._tokenizer if auto_class == "AutoTokenizer" else copy.deepcopy(self._model.config)

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("A loaded model cannot be sent to workers. Save it, and give Engine its directory.")


def _locate_source(model: Any) -> tuple[str, Path, str | None]:
    """Return the name, the directory and the hub revision that `model` was loaded from. Nothing is downloaded."""
    name = model.name_or_path or type(model).__name__
    if Path(name).is_dir():
        return str(Path(name).resolve()), Path(name), None
    try:
        path = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
    except ValueError:  # not a hub name
        path = None
    return (name, Path(path).parent, Path(path).parent.name) if isinstance(path, str) else (name, Path(name), None)


def _copy_modules(model: Any) -> Any:
    """Return a copy of `model` without its hooks, whose parameters are new objects on the same storage."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        is_plain = type(parameter) is torch.nn.Parameter
        memo[id(parameter)] = torch.nn.Parameter(parameter.data, False) if is_plain else copy.copy(parameter)
    memo |= {id(buffer): buffer.detach() for buffer in model.buffers()}
    hook_tables = [getattr(module, name) for module in model.modules() for name in _HOOK_ATTRIBUTES]
    memo |= {id(table): OrderedDict() for table in hook_tables}
    hooks = (hook for table in hook_tables for hook in table.values())
    if any(not getattr(hook, "__module__", "").startswith(("transformers", "accelerate")) for hook in hooks):
        log.warning("The model's hooks stay registered, but they do not run in latentcode's forward passes.")
    return copy.deepcopy(model, memo)


def _compute_model_checksum(model: Any) -> str:
    """Return a digest of the weights and the settings that the outputs of `model` depend on.

    A tensor's version counter misses changes through `.data`, and hashing every byte would be slow. So each tensor
    is reduced on its own device to row and column sums of its bits.
    """
    config = {
        name: value for name, value in model.config.to_dict().items() if name not in ("use_cache", "_name_or_path")
    }
    adapters = [[vars(module).get(name) for name in _ADAPTER_ATTRIBUTES] for module in model.modules()]
    eos_token_id = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    digest = hashlib.sha256(repr((sorted(config.items()), adapters, eos_token_id)).encode())
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        data = tensor.data.contiguous().flatten().view(torch.uint8)
        data = data.clone() if data.storage_offset() % 8 else data
        size = len(data) - len(data) % (8 * _CHECKSUM_COLUMNS)
        words = data[:size].view(torch.int64).view(-1, _CHECKSUM_COLUMNS)
        digest.update(f"{name} {tensor.dtype} {tensor.shape} {tensor.device}".encode())
        for part in (words.sum(0), words.sum(1), data[size:]):
            digest.update(part.cpu().numpy().tobytes())
    return digest.hexdigest()
