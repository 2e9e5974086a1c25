"""Load a generation backend together with its steering vectors and safeguard."""

from dataclasses import replace

from latentcode.backends.base import GenerationBackend
from latentcode.backends.factory import BackendConfig, create_backend
from latentcode.data.io import PathLike
from latentcode.errors import InputError
from latentcode.steering.safe_generation import Safeguard


def load_generator(
    config: BackendConfig, vectors_path: PathLike | None, safe: bool
) -> tuple[GenerationBackend, Safeguard | None]:
    """Return the backend of `config` and, if `safe`, its safeguard.

    `vectors_path` is a file or "bundled". Its vectors supply the default model. They go to the safeguard if `safe`,
    and steer every completion otherwise.

    Raises `InputError` if they cannot steer this backend or, without `safe`, failed validation.
    """
    vectors = None
    if vectors_path:
        from latentcode.steering.vectors import Vectors  # imports torch

        if config.endpoint:
            raise InputError("--steer needs a local model. Serve the output of `latentcode steer export` instead.")
        if config.vllm_python:
            raise InputError(
                "--steer does not work with --vllm. Give the output of `latentcode steer export` as --model."
            )
        vectors = Vectors.load(vectors_path)
        if config.model in (None, vectors.card.model.name):
            config = replace(config, model=vectors.card.model.name, revision=vectors.card.model.revision)
    backend = create_backend(config)
    if vectors and backend.engine and not safe:
        vectors.require_success()
        return vectors.author(backend.engine), None
    return backend, Safeguard.of(backend, vectors) if safe else None
