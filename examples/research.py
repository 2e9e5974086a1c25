"""Activations from a model that is already loaded. Run it from the repository's root, optionally with a model."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from latentcode import Engine, capture, load_samples

name = sys.argv[1] if sys.argv[1:] else "ibm-granite/granite-4.0-350m"
engine = Engine(AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name))
result = capture(load_samples("examples/answers.csv"), engine)
print(result.activations.shape, result.row_ids, result.labels)
