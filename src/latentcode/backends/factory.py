"""Select and construct a generation backend."""

from dataclasses import dataclass

from latentcode.backends.base import GenerationBackend
from latentcode.backends.local import LocalAuthor
from latentcode.backends.openai import Endpoint
from latentcode.backends.vllm import VLLMBackend
from latentcode.engine.engine import Engine
from latentcode.errors import InputError
from latentcode.settings import DEFAULT_MODEL


@dataclass(frozen=True)
class BackendConfig:
    """A `model` in this process, in the vLLM of the interpreter `vllm_python`, or at the URL `endpoint`."""

    model: str | None = None
    endpoint: str | None = None
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    vllm_python: str | None = None


def create_backend(config: BackendConfig) -> GenerationBackend:
    """Return the backend that `config` describes. No weights are loaded yet.

    Raises `InputError` if a local model or vLLM is not found, or the fields of `config` are invalid or conflict.
    """
    if config.endpoint is None:
        model = config.model or DEFAULT_MODEL
        options = {"device": config.device, "dtype": config.dtype, "revision": config.revision}
        if config.vllm_python is not None:
            return VLLMBackend(config.vllm_python, model, **options)
        return LocalAuthor(Engine(model, **options))
    if config.vllm_python is not None:
        raise InputError("Give either --endpoint or --vllm.")
    if config.model is None:
        raise InputError("An endpoint needs the name of a model that it serves. Add --model NAME.")
    return Endpoint(config.endpoint, config.model)
