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

    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data:  # Spaces and line ends have a zero high byte in UTF-16.
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = None
    # A binary file, or UTF-8 with a stray zero byte, can pass for UTF-16 without any spaces.
    if text is None or "\0" in text or (encoding.endswith(("-le", "-be")) and not _spaced(text)):
        raise TextError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8")
    if not text.strip():
        raise TextError(f"{path} is empty")
    return text


def _spaced(text: str) -> bool:
    return sum(map(text.count, " \t\r\n")) > len(text) / 1000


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
