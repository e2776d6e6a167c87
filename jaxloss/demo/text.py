"""Reads a text and turns it into token ids, for training and held out."""

import codecs
import collections
import dataclasses
import re
import unicodedata
from pathlib import Path

import numpy as np

_FEWEST_TOKENS = 20
_MOST_WORDS = 4000
# Chinese and Japanese put no space between words, so each of their characters is a token.
_TOKEN = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff]+|\S")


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
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None

    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise TextError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8")
    if not text.strip():
        raise TextError(f"{path} is empty")
    return text


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows in its spaces and line ends, which UTF-8 never pairs with zero.
    units = np.frombuffer(data, "<u2", len(data) // 2)
    spaces = np.frombuffer(b" \r\n", np.uint8).astype(int)
    little, big = np.isin(units, spaces).sum(), np.isin(units, spaces << 8).sum()
    if max(little, big) > max(1, len(units) // 10000):
        return "utf-16-le" if little > big else "utf-16-be"
    return "utf-8-sig"


def tokenise(text: str) -> Corpus:
    """Words and punctuation, whatever space lies between them. The last tenth is held out."""
    tokens = _TOKEN.findall(unicodedata.normalize("NFC", text).lower())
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
