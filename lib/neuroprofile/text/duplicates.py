"""Finding test texts that repeat a training text, or an earlier test text.

Two texts are duplicates if they differ only in letter case, in the amount and kind of white space, or in how Unicode
composes their accents. Nothing looser is safe, since one word or one mark can change a label. Labels play no part.
"""

import hashlib
import unicodedata
from collections.abc import Iterator

import numpy as np
import pandas as pd

from neuroprofile.arrays import batches
from neuroprofile.data.dataset import Split
from neuroprofile.data.duplicates import Duplicates

TEXTS_AT_ONCE = 1000  # bounds the memory, if the texts are read lazily


def find_duplicates(test: Split, train: Split | None = None) -> Duplicates:
    """Find the test texts that repeat a training text or an earlier test text. Only hashes stay in memory."""
    # Texts are numbered through both sets, the training texts first.
    splits = [train, test] if train else [test]
    n_train = len(train) if train else 0
    first_of_form: dict[bytes, int] = {}
    exact_hashes = []
    first_equal = []
    for number, text in enumerate(_texts_of(splits)):
        exact_hashes.append(_hash(text))
        first_equal.append(first_of_form.setdefault(_hash(normal_form(text)), number))

    originals = np.array(first_equal, int)
    numbers = np.arange(len(originals))
    copies = numbers[(originals != numbers) & (numbers >= n_train)]
    matches = originals[copies]
    hashes = np.array(exact_hashes, bytes)
    labels = np.concatenate([split.labels for split in splits])
    pairs = pd.DataFrame(
        {
            "position": copies - n_train,
            "label": labels[copies],
            "match_set": np.where(matches < n_train, "train", "test"),
            "match_position": np.where(matches < n_train, matches, matches - n_train),
            "match_label": labels[matches],
            "identical": hashes[copies] == hashes[matches],
        }
    )
    return Duplicates(n_test=len(test), pairs=pairs)


def normal_form(text: str) -> str:
    """The text in small letters, with single spaces and composed accents.

    It uses NFC and `lower`. NFKC would equate "10²" with "102", and `casefold` the German words "Maße" and "Masse".
    """
    return unicodedata.normalize("NFC", " ".join(text.lower().split()))


def _texts_of(splits: list[Split]) -> Iterator[str]:
    for split in splits:
        for rows in batches(split.images.shape, TEXTS_AT_ONCE):
            yield from split.images[rows]


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
