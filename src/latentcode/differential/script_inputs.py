"""Variations of a script's sample input that keep its layout."""

import random
import re


def mutate_script_input(text: str, rng: random.Random) -> str:
    """Return `text` with the tokens of one line redrawn from that line. Counts, which come first, stay valid."""
    lines = [line.split(" ") for line in text.splitlines()]
    tokens = rng.choice([line for line in lines[1:] if len(line) > 2 or len(line[0]) > 2] or lines[-1:])
    if len(tokens) == 1 and not re.fullmatch(r"-?\d+", tokens[0]):
        tokens[0] = "".join(rng.choices(tokens[0], k=len(tokens[0])))
    elif len(lines) == 1 and tokens[index := rng.randrange(len(tokens))].isdecimal():
        tokens[index] = str(rng.randint(1, max(2, min(int(tokens[index][:9]), 200))))
    else:
        tokens[:] = rng.sample(tokens, len(tokens)) if rng.random() < 0.5 else rng.choices(tokens, k=len(tokens))
    return "".join(" ".join(line) + "\n" for line in lines)
