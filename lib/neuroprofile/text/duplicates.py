"""Finding test texts that repeat a training text, or an earlier test text.

Two texts are duplicates if they differ only in letter case, in the amount and kind of white space, or in how Unicode
composes their accents. Nothing looser is safe, since one word or one mark can change a label. Labels play no part.
"""

import hashlib
import unicodedata

import numpy as np

from neuroprofile.arrays import batches
from neuroprofile.data.dataset import Split
from neuroprofile.data.duplicates import Duplicates

TEXTS_AT_ONCE = 1000  # bounds the memory, if the texts are read lazily


def find_duplicates(test: Split, train: Split | None = None) -> Duplicates:
    """Find the test texts that repeat a training text or an earlier test text. Only hashes stay in memory."""
    if train is None:
        duplicates = Duplicates.of_equal_keys(_keys(test), test.labels)
    else:
        duplicates = Duplicates.of_equal_keys(_keys(test), test.labels, _keys(train), train.labels)
    pairs = duplicates.pairs
    texts = {"test": test.images, "train": train.images if train else ()}
    are_identical = [
        texts["test"][pair.position] == texts[pair.match_set][pair.match_position]
        for pair in pairs.itertuples()
    ]
    pairs["identical"] = np.array(are_identical, bool)
    return duplicates


def normal_form(text: str) -> str:
    """The text in small letters, with single spaces and composed accents.

    It uses NFC and `lower`. NFKC would equate "10²" with "102", and `casefold` the German words "Maße" and "Masse".
    """
    return unicodedata.normalize("NFC", " ".join(text.lower().split()))


def _keys(split: Split) -> list[bytes]:
    """A hash of each text's normal form."""
    keys = []
    for rows in batches(split.images.shape, TEXTS_AT_ONCE):
        forms = (normal_form(text).encode(errors="surrogatepass") for text in split.images[rows])
        keys += [hashlib.sha256(form).digest() for form in forms]
    return keys
