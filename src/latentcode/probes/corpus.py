"""The bundled corpus: model-written tasks and programs, labelled by running their tests."""

from latentcode.data.samples import Sample, load_samples
from latentcode.settings import BUNDLED_DIRECTORY

CORPUS_PATH = BUNDLED_DIRECTORY / "corpus.jsonl.gz"


def load_corpus() -> list[Sample]:
    """Return the graded samples on which `fit` works when it is given none."""
    return load_samples(CORPUS_PATH)
