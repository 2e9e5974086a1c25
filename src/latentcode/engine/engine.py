"""The entry point to a local model.

torch and transformers take seconds to import, so each is imported only where it is used.
"""

import os
import platform
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from latentcode.engine.checkpoint import Checkpoint, summarize_error
from latentcode.engine.passages import Capture, Passage, Taps
from latentcode.engine.quantization import (
    configure_quantization,
    get_quantization_config,
    translate_quantization_errors,
)
from latentcode.errors import InputError
from latentcode.jobs.digest import compute_digest
from latentcode.jobs.runner import Job
from latentcode.settings import DEFAULT_MODEL, FASTEST_DTYPE, SPLIT_DEVICE

if TYPE_CHECKING:
    import torch

    from latentcode.engine.conversation_encoding import ChatEncoder
    from latentcode.engine.model_runner import ModelRunner


class Engine:
    """A model on a device. Each part loads on first use, so fully cached work loads no weights.

    Args:
        model: A hub name or a directory; or a loaded transformers model, which is used as it is and left unchanged.
        tokenizer: The tokenizer of a loaded `model`.
        device: "cpu", "cuda", "cuda:N", "mps", or "split" for all GPUs. By default, the best available.
        dtype: "float32", "bfloat16", "float16", "int8" (CPU only, without gradients), or "fastest" for int8 where it
            is fast and accurate. By default, bfloat16 on GPUs that support it, else float32.
        revision: The hub revision.

    Raises:
        InputError: The model is not found, or `device` or `dtype` is not available.
    """

    def __new__(
        cls,
        model: Any = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
    ) -> "Engine":
        if hasattr(model, "named_modules"):
            from latentcode.engine.loaded_model import LoadedEngine

            return super().__new__(LoadedEngine)
        return super().__new__(cls)

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
    ) -> None:
        if tokenizer is not None:
            raise InputError(f"tokenizer applies only to a loaded model, and model is {model!r}. Omit it.")
        self._requested_device, self._requested_dtype = device, dtype
        if device not in (None, "cpu") or dtype not in (None, "float32", "bfloat16", FASTEST_DTYPE):
            _ = self.device if dtype == FASTEST_DTYPE else self.dtype  # validate both before any download
        self.checkpoint = Checkpoint.resolve(model, revision)

    @cached_property
    def device(self) -> "torch.device":
        from latentcode.engine.devices import choose_device

        return choose_device(self._requested_device)

    @cached_property
    def dtype(self) -> "torch.dtype":
        from latentcode.engine.devices import choose_dtype, choose_fastest_dtype

        if self._requested_dtype == FASTEST_DTYPE:
            return choose_fastest_dtype(self.load_pretrained("AutoConfig"), self.device)
        return choose_dtype(self._requested_dtype, self.device)

    @cached_property
    def config(self) -> Any:
        return self.load_pretrained("AutoConfig").get_text_config()

    @cached_property
    def chat(self) -> "ChatEncoder":
        from latentcode.engine.conversation_encoding import ChatEncoder

        return ChatEncoder(self.load_pretrained("AutoTokenizer"))

    @property
    def layer_count(self) -> int:
        return self.config.num_hidden_layers

    @cached_property
    def context_length(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or 2**20

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling on a worker yields that worker's resident copy of the model."""
        name, revision = self.checkpoint.name, self.checkpoint.revision
        return _get_worker_engine, (name, revision, self._requested_device, self._dtype_name, self.identity)

    def create_sibling(self, model: str) -> "Engine":
        """Return an engine for `model` with this engine's device and dtype."""
        return Engine(model, device=str(self.device), dtype=self._dtype_name)

    def select_dtype(self, dtype: str | None) -> "Engine":
        """Return this engine if `dtype` resolves to its dtype, else an engine for the same checkpoint in `dtype`."""
        name, revision = self.checkpoint.name, self.checkpoint.revision
        engine = Engine(name, device=self._requested_device, dtype=dtype, revision=revision)
        return self if engine.dtype == self.dtype else engine

    @property
    def _dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def layers_with_heads(self) -> tuple[int, ...]:
        from latentcode.engine.architecture import Architecture, create_meta_model

        return tuple(Architecture.from_model(create_meta_model(self.load_pretrained("AutoConfig"))).projections)

    @cached_property
    def identity(self) -> str:
        """A digest of every property of the model that results depend on."""
        from latentcode.engine.int8_weights import INT8_FORMAT_VERSION

        format_version = [INT8_FORMAT_VERSION] if self._dtype_name == "int8" else []
        return compute_digest(self.checkpoint.identity, str(self.dtype), *format_version)

    @property
    def local_identity(self) -> str:
        """Like `identity`, but computed without torch: the inputs that decide the dtype replace the dtype."""
        machine = platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")
        return compute_digest(self.checkpoint.identity, self._requested_device, self._requested_dtype, machine)

    @cached_property
    def model_runner(self) -> "ModelRunner":
        """The loaded model. Raises `InputError` if weights are missing or do not fit in memory."""
        import torch

        from latentcode.engine.int8_linear import quantize_model
        from latentcode.engine.int8_weights import Int8WeightLoader
        from latentcode.engine.model_runner import ModelRunner

        config, placement = self.load_pretrained("AutoConfig"), dict[str, Any]()
        if self._requested_device == SPLIT_DEVICE:
            placement["device_map"] = "auto"
        elif get_quantization_config(config):  # some quantized layers cannot be moved after loading
            placement["device_map"] = {"": self.device}
        # In the checkpoint's own dtype, transformers maps the weights into memory without reading them.
        dtype = "auto" if self.dtype == torch.int8 else self.dtype
        model, loading_info = self.load_pretrained(
            "AutoModelForCausalLM", dtype=dtype, use_safetensors=True, output_loading_info=True, **placement
        )
        if missing := sorted(loading_info["missing_keys"]):  # transformers would initialize them randomly
            raise InputError(f"{self.checkpoint.name} has no weights for {missing[0]}. Download it again.")
        too_large = f"{self.checkpoint.name} does not fit in the memory of {self._requested_device or self.device}."
        if self._requested_device == SPLIT_DEVICE and {"cpu", "disk"} & set(
            getattr(model, "hf_device_map", {}).values()
        ):
            raise InputError(f"{too_large} Use more GPUs, or a smaller model.")
        with translate_quantization_errors(self.checkpoint.name, config):
            if self.dtype == torch.int8:
                quantize_model(model, Int8WeightLoader(self.checkpoint, model))
            try:
                return ModelRunner(model if placement else model.to(self.device))
            except torch.OutOfMemoryError:
                raise InputError(f"{too_large} Split it over several GPUs with --device split.") from None

    def preload_weights(self, taps: Taps, *, logprobs: bool) -> None:
        """Load the weights that a capture at `taps` uses, with the LM head if `logprobs`, by running a short one."""
        list(
            self._capture_uncached(
                [Passage(np.arange(2, dtype=np.int32), ((0, 2),), (1, 2) if logprobs else None)], taps
            )
        )

    def unload_weights(self) -> None:
        """Free the weights. They load again when next needed."""
        vars(self).pop("model_runner", None)

    def capture(
        self, passages: Sequence[Passage], taps: Taps, *, use_cache: bool = True
    ) -> Iterator[tuple[int, Capture]]:
        """Yield (index, capture) at `taps` for each of `passages`, in any order.

        Without `use_cache`, the activation cache is neither read nor written, and no progress is shown.

        Raises:
            InputError: A passage exceeds the context length, or a tapped layer does not exist.
        """
        if (max_length := max((len(passage.tokens) for passage in passages), default=0)) > self.context_length:
            raise InputError(f"{max_length} tokens do not fit the model's context of {self.context_length}.")
        return (
            self.create_capture_job(taps).stream_results(passages)
            if use_cache
            else self._capture_uncached(passages, taps)
        )

    def create_capture_job(self, taps: Taps) -> Job[Passage, Capture]:
        """Return the cached job that captures the activations of passages at `taps`."""
        identity = self.identity
        return Job[Passage, Capture](
            label="Capturing",
            get_key=lambda passage: compute_digest(
                identity, passage.tokens.tobytes(), passage.spans, passage.scored, passage.traced, vars(taps)
            ),
            compute_batch=lambda pending: self._capture_uncached(pending, taps),
            encode=lambda result: safetensors.numpy.save(vars(result)),
            decode=lambda data: Capture(**safetensors.numpy.load(data)),
            cache_name="activations",
            get_group=lambda passage: passage.prefix_key,
        )

    @property
    def all_layer_taps(self) -> Taps:
        return Taps(tuple(range(1, self.layer_count + 1)))

    def _capture_uncached(self, passages: Sequence[Passage], taps: Taps) -> Iterator[tuple[int, Capture]]:
        from latentcode.engine.capture import capture_activations

        return capture_activations(self.model_runner, passages, taps)

    def load_pretrained(self, auto_class: str, **options: Any) -> Any:
        """Load the checkpoint with transformers' `auto_class` and `options`. Raises `InputError` on failure."""
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        loader, directory = getattr(transformers, auto_class), self.checkpoint.directory
        try:
            if not auto_class.startswith("AutoModel"):
                return loader.from_pretrained(directory, trust_remote_code=False, **options)
            config = self.load_pretrained("AutoConfig")
            with translate_quantization_errors(self.checkpoint.name, config):
                configure_quantization(config)
                return loader.from_pretrained(directory, trust_remote_code=False, config=config, **options)
        except (InputError, torch.OutOfMemoryError):
            raise
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            raise InputError(
                f"{self.checkpoint.name} does not load ({summarize_error(error)}). "
                "Name an undamaged decoder-only model that transformers supports."
            ) from error


@lru_cache(1)  # one model per worker
def _get_worker_engine(name: str, revision: str | None, device: str | None, dtype: str, identity: str) -> Engine:
    import torch

    if dtype == "int8" and device is None and torch.cuda.is_available():
        raise InputError("The driver chose dtype 'int8' for its CPU, but a worker has a GPU. Add --dtype bfloat16.")
    device = device or (SPLIT_DEVICE if torch.cuda.device_count() > 1 else None)  # a worker sees only its assigned GPUs
    engine = Engine(name, device=device, dtype=dtype, revision=revision)
    if engine.identity != identity:
        raise InputError(f"A worker's copy of {name} differs from this machine's. Copy the same files to every node.")
    return engine
