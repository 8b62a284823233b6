"""From texts to batches of token ids, with a Hugging Face tokenizer."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from neuroprofile.arrays import lock_for_a_module

# One text as a model takes it: (fields, tokens). The first field is the token ids, and another may be their types.
Encoding = np.ndarray

# Of different lengths, and with capitals, accents, digits and spacing, which tokenizers treat differently.
PROBE_TEXTS = (
    "It was good.",
    "Why has my card NOT arrived?  I ordered it on 12 May,\nat the caf\u00e9!",
    "A dull, slow and rather pointless story \U0001f641 \u4e0d\u597d",
)
# WordPiece reads a word of up to this many characters, and the space after it. A longer word is one unknown token.
LONGEST_WORD = 101
# A tokenizer keeps some hundred bytes for each token, even for those that it cuts off.
CHARACTERS_AT_ONCE = 2**17
# The steps of a tokenizer.json that turn a text into tokens.
_TOKENIZING_STEPS = ("normalizer", "pre_tokenizer", "model")
# Each call writes its options into the tokenizer.
_ONE_CALL_AT_A_TIME = lock_for_a_module()


class Encoder:
    """A private copy of a tokenizer, which truncates to `max_tokens`.

    Attributes:
        fields: the model's argument for each row of an `Encoding`.
        max_characters: enough for `max_tokens` of the longest tokens or words.
    """

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._vocabulary = self._tokenizer.get_vocab()
        if self._vocabulary.keys() <= set(tokenizer.all_special_tokens):
            # This is what transformers makes of a folder without a tokenizer's files.
            raise ValueError(
                "The tokenizer has no vocabulary. Save the model's tokenizer in the model's folder, with "
                "tokenizer.save_pretrained."
            )
        self.max_tokens = max_tokens
        self.max_characters = max_tokens * max(LONGEST_WORD, *map(len, self._vocabulary))
        self.fields = ["input_ids", *sorted(self._tokenizer("a").keys() - {"input_ids", "attention_mask"})]
        special = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0]
        # A model cannot run on no tokens, so an empty text is given as the token that starts or ends one.
        self._empty = np.zeros((len(self.fields), 1), np.int32)
        self._empty[0] = next(token for token in special if token is not None)

    def encodings(self, texts: Sequence[str] | np.ndarray) -> list[Encoding]:
        return [each if each.size else self._empty for each in self._encoded(texts, self.max_tokens)]

    def are_truncated(self, texts: np.ndarray) -> np.ndarray:
        """(texts,): whether each has too many tokens, or so many characters that its middle is dropped."""
        n_tokens = [encoding.shape[1] for encoding in self._encoded(texts, self.max_tokens + 1)]
        n_characters = [len(text) for text in texts]
        return (np.array(n_tokens) > self.max_tokens) | (np.array(n_characters) >= 2 * self.max_characters)

    def digest(self) -> str:
        """A hash of what decides a text's tokens. It does not cover where the tokenizer came from, or how it pads."""
        described = {
            "vocabulary": self._vocabulary,
            "truncation": [self.max_tokens, self._tokenizer.truncation_side],
            "probes": [encoding.tolist() for encoding in self.encodings(PROBE_TEXTS)],
        }
        if hasattr(self._tokenizer, "backend_tokenizer"):  # one that is written in Python has no description
            steps = json.loads(self._tokenizer.backend_tokenizer.to_str())
            described |= {step: steps[step] for step in _TOKENIZING_STEPS}
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def _encoded(self, texts: Sequence[str] | np.ndarray, max_tokens: int) -> Iterator[Encoding]:
        for group in _groups_of_bounded_size(texts):
            with _ONE_CALL_AT_A_TIME:
                encoded = self._tokenizer(
                    group, truncation=True, max_length=max_tokens, return_attention_mask=False
                )
            for fields in zip(*(encoded[field] for field in self.fields), strict=True):
                yield np.array(fields, np.int32)


def _groups_of_bounded_size(texts: Sequence[str] | np.ndarray) -> Iterator[list[str]]:
    group: list[str] = []
    n_characters = 0
    for text in texts:
        group.append(text)
        n_characters += len(text) + 1
        if n_characters >= CHARACTERS_AT_ONCE:
            yield group
            group = []
            n_characters = 0
    if group:
        yield group


def batches_by_length(lengths: dict[int, int], max_tokens: int, max_padding: int) -> Iterator[list[int]]:
    """Batches of rows whose texts have similar lengths.

    Args:
        lengths: the number of tokens in each row.
        max_tokens: in a batch, with its padding. A longer text gets a batch of its own.
        max_padding: the most padding tokens in a batch.
    """
    batch: list[int] = []
    real_tokens = 0
    for row in sorted(lengths, key=lengths.__getitem__):
        padded_tokens = len(batch) * lengths[row]  # of the rows so far, if this one joins them
        is_full = padded_tokens + lengths[row] > max_tokens or padded_tokens - real_tokens > max_padding
        if batch and is_full:
            yield batch
            batch = []
            real_tokens = 0
        batch.append(row)
        real_tokens += lengths[row]
    if batch:
        yield batch


def padded(encodings: Sequence[Encoding], pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    """The batch (fields, texts, tokens), and a mask (texts, tokens) of its real tokens.

    The padding is on the right, whatever the tokenizer prefers, so that every token keeps its position.
    """
    lengths = np.array([encoding.shape[1] for encoding in encodings])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    batch = np.zeros((len(encodings[0]), *is_real.shape), np.int64)
    batch[0] = pad_id
    batch[:, is_real] = np.concatenate(encodings, axis=1)
    return batch, is_real
