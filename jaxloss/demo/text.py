"""Reads a text and turns it into token ids, for training and held out."""

import collections
import dataclasses
import re
import unicodedata
from pathlib import Path

import numpy as np

from jaxloss._extras import require

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be"]
_FEWEST_TOKENS = 20
_MOST_WORDS = 4000
# Chinese and Japanese put no space between words, so each of their characters is a token.
_LETTER = r"[^\W\u3040-\u30ff\u3400-\u9fff]"


class TextError(Exception):
    """The text cannot be trained on. The message is one line, for the user."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    held_out: np.ndarray
    vocabulary_size: int  # Id 0 stands for every rare word.


def default_text() -> str:
    """The Python language reference, without the repeats that would leak into held-out text."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def read_text(path: Path) -> str:
    """The contents of a UTF-8 or UTF-16 file, with or without a byte order mark."""
    require("the demo's --text", "flax", "charset_normalizer")
    from charset_normalizer import from_path

    try:
        match = from_path(path, cp_isolation=_ENCODINGS).best()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    if match is None or "\0" in (text := str(match)):
        raise TextError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8")
    if not text.strip():
        raise TextError(f"{path} is empty")
    return text


def split_words(text: str) -> list[str]:
    """Words and punctuation in lower case, whatever space lies between them."""
    text = unicodedata.normalize("NFC", text.lower())
    # Python's \w leaves out combining marks, such as Hindi's vowel signs, and Persian's joiners.
    marks = "".join(c for c in set(text) if unicodedata.category(c)[0] == "M") + "\u200c\u200d"
    return re.findall(rf"{_LETTER}(?:{_LETTER}|[{marks}])*|\S[{marks}]*", text)


def tokenise(text: str) -> Corpus:
    """Numbers the words of a text by their frequency. The last tenth is held out."""
    tokens = split_words(text)
    if len(tokens) < _FEWEST_TOKENS:
        raise TextError(f"the text has {len(tokens)} tokens; at least {_FEWEST_TOKENS} are needed")
    cut = len(tokens) - len(tokens) // 10
    counts = collections.Counter(tokens[:cut]).most_common(_MOST_WORDS)
    # Words seen once stay unknown, so that the model learns to expect unknown words.
    known = {word: i for i, (word, count) in enumerate(counts, 1) if count > 1}
    if not known:
        raise TextError("no word of the text occurs twice, so there is nothing to learn")
    ids = np.array([known.get(token, 0) for token in tokens], np.int32)
    return Corpus(ids[:cut], ids[cut:], len(known) + 1)
