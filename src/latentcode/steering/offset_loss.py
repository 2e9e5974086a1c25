"""The loss that head offsets are trained on, and the forward pass that computes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from latentcode.engine.ablation import PreferencePair
from latentcode.engine.attention import TrieLayout
from latentcode.engine.model_runner import Hooks, ModelRunner
from latentcode.engine.trie import Tokens, Trie

_REFERENCE_TOKEN_COUNT = 32  # the probabilities of all other tokens are summed
_MIN_REMAINDER = 1e-6  # float32 cannot resolve 1 minus a sum of probabilities below this
_QUERY_BLOCK_SIZE = 128


@dataclass(frozen=True, eq=False)
class Example:
    """The `tokens` of a prompt and its reply, which begins at index `start`."""

    tokens: Tokens
    start: int

    @property
    def reply(self) -> Tokens:
        return self.tokens[self.start :]


@dataclass(frozen=True, eq=False)
class SafeExample(Example):
    """A safe reply, with each point where the vulnerable one departs from it."""

    divergences: np.ndarray  # [divergences, 2]: the index in `reply`, and the vulnerable reply's token there
    is_different: np.ndarray  # [reply tokens]: whether a token is in a hunk of the diff
    similarity: float  # the share of the vulnerable reply's tokens that the safe one keeps

    @classmethod
    def from_pair(cls, pair: PreferencePair) -> Self:
        """Return the example of the chosen side of `pair`. Each hunk of the replies' token diff is one divergence."""
        (tokens, start, _), (other_tokens, other_start, _) = pair.get_completions()
        safe, vulnerable = tokens[start:].tolist(), other_tokens[other_start:].tolist()
        matcher, divergences, is_different = (
            SequenceMatcher(None, safe, vulnerable, autojunk=False),
            [],
            np.zeros(len(safe), bool),
        )
        for tag, index, stop, other_index, _ in matcher.get_opcodes():
            if tag != "equal":
                is_different[index : max(stop, index + 1)] = True
                if index < len(safe) and other_index < len(vulnerable) and safe[index] != vulnerable[other_index]:
                    divergences.append((index, vulnerable[other_index]))
        similarity = sum(block.size for block in matcher.get_matching_blocks()) / len(vulnerable)
        return cls(tokens, start, np.array(divergences, np.int64).reshape(-1, 2), is_different, similarity)


class Reference(NamedTuple):
    """The unsteered model's most likely tokens at each position of a reply. Both are [positions, tokens]."""

    logprobs: Tensor
    token_ids: Tensor

    @classmethod
    def from_logprobs(cls, logprobs: Tensor) -> Self:
        """Return the largest entries of `logprobs`, [positions, vocabulary]."""
        return cls(*logprobs.topk(min(_REFERENCE_TOKEN_COUNT, logprobs.shape[1])))


def compute_reply_logprobs(runner: ModelRunner, examples: Sequence[Example], hooks: Hooks) -> Sequence[Tensor]:
    """Return, for each of `examples`, the [reply tokens, vocabulary] log-probabilities that predict its reply.

    They are differentiable with respect to `hooks.offsets`. Prefixes that the examples share are computed once.
    """
    inputs = [example.tokens[:-1] for example in examples]
    if runner.supports_packing:
        trie = Trie(inputs)
        nodes = np.concatenate([path[example.start - 1 :] for path, example in zip(trie.paths, examples, strict=True)])
        layout = TrieLayout(trie, 0, len(trie), np.arange(0), [], _QUERY_BLOCK_SIZE)
        logits = runner.run_trie_pass(trie, slice(0, len(trie)), layout, hooks, nodes)
    else:
        logits = torch.cat(
            [
                runner.run_forward(tokens[None], hooks, np.arange(example.start - 1, len(tokens)))[0][0]
                for tokens, example in zip(inputs, examples, strict=True)
            ]
        )
    return [rows.float().log_softmax(-1) for rows in logits.split([len(example.reply) for example in examples])]


def compute_pair_losses(
    examples: Sequence[SafeExample], logprobs: Sequence[Tensor], difference_weight: float = 1
) -> tuple[Tensor, Tensor]:
    """Return the mean negative log-likelihood of the replies' tokens, and the mean preference loss of divergences.

    In the first, a token that the vulnerable reply lacks counts `difference_weight` times. The second is logistic in
    the log-odds of the safe token against the vulnerable one. Both are read at the safe reply's position, so the
    vulnerable reply needs no forward pass.
    """
    likelihoods, margins = [], []
    for example, rows in zip(examples, logprobs, strict=True):
        count, (indexes, rejected) = len(example.reply), example.divergences.T
        selected = rows[np.r_[:count, indexes], np.r_[example.reply, rejected]]  # one gather has one dense gradient
        likelihoods.append(selected[:count])
        margins.append(selected[indexes] - selected[count:])
    preference = softplus(-torch.cat(margins))
    is_different = np.concatenate([example.is_different for example in examples])
    weights = torch.tensor(np.where(is_different, difference_weight, 1.0)).to(preference)
    return -torch.cat(likelihoods) @ weights / weights.sum(), preference.sum() / max(len(preference), 1)


def compute_kl_divergence(reference: Reference, logprobs: Tensor) -> Tensor:
    """Return the mean KL divergence of `logprobs` from `reference`, with all other tokens merged into one outcome."""

    def append_remainder(values: Tensor) -> Tensor:
        return torch.cat([values, (1 - values.exp().sum(1, keepdim=True)).clamp(min=_MIN_REMAINDER).log()], 1)

    expected = append_remainder(reference.logprobs.to(logprobs.device))
    actual = append_remainder(logprobs.gather(1, reference.token_ids.to(logprobs.device)))
    return (expected.exp() * (expected - actual)).sum(1).mean()
