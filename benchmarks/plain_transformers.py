"""The baseline of `latentcode rank`: a float32 transformers script that pools each text's hidden states.

Usage: plain_transformers.py MODEL_DIRECTORY TEXTS.json. It runs length-sorted batches, and computes no logits.
"""

import json
import sys
from itertools import batched
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

BATCH_SIZE = 4


@torch.inference_mode()
def main(model_directory, texts_path):
    tokenizer = AutoTokenizer.from_pretrained(model_directory, padding_side="right")
    model = AutoModel.from_pretrained(model_directory, dtype=torch.float32)
    sequences = sorted(tokenizer(json.loads(Path(texts_path).read_text())).input_ids, key=len)
    for batch in batched(sequences, BATCH_SIZE, strict=False):
        inputs = tokenizer.pad({"input_ids": list(batch)}, return_tensors="pt")
        # Padding is on the right, where the causal mask hides it.
        states = model(inputs.input_ids, use_cache=False, output_hidden_states=True).hidden_states
        weights = inputs.attention_mask[:, None] / inputs.attention_mask.sum(1)[:, None, None]
        print(*torch.cat([weights @ layer for layer in states], 1).mean((1, 2)).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
