"""`python -m jaxloss.demo`."""

import codecs
import os
import re
import subprocess
import sys

import pytest

from jaxloss.demo.text import TextError, default_text, read_text, split_words, tokenise

TEXTS = {
    "english": "“The café is open,” she said.\nThe café is small, and the door is blue.\n" * 3,
    "russian": "Мы пишем текст, и мы читаем текст.\n" * 4,
    "hindi": "यह एक किताब है। हम किताब पढ़ते हैं।\n" * 3,
    "japanese": "一日に本を読む。一日に本を書く。\n" * 3,
}


def demo(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    command = [sys.executable, "-m", "jaxloss.demo", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


@pytest.mark.slow
@pytest.mark.oldest_jax
def test_training_lowers_perplexity_and_matches_optax():
    run = demo("--steps", 15)
    assert run.returncode == 0, run.stderr
    assert "data 2 x model 4" in run.stdout and "100%" in run.stdout
    before, after = map(float, re.findall(r"perplexity \w+: ([\d.]+)", run.stdout))
    assert after < before / 10
    differences = re.search(r"loss (\S+), gradients (\S+)", run.stdout).groups()
    assert max(map(float, differences)) < 1e-5


def test_a_bad_file_gets_one_line(tmp_path):
    run = demo("--text", tmp_path / "missing.txt")
    assert (run.returncode, run.stdout) == (1, "")
    assert re.fullmatch(r"error: cannot read .*missing.txt: No such file.*\n", run.stderr)


@pytest.mark.parametrize("language", TEXTS)
def test_encodings_and_line_ends(tmp_path, language):
    path, want = tmp_path / "text", tokenise(TEXTS[language])
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        for mark in ("", "\ufeff"):
            for end in ("\n", "\r\n", "\r"):
                path.write_bytes((mark + TEXTS[language].replace("\n", end)).encode(encoding))
                assert read_text(path).replace(end, "\n") == TEXTS[language]
                assert tokenise(read_text(path)).train.tolist() == want.train.tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (codecs.BOM_UTF16_LE, "is empty"),
        (TEXTS["english"].encode("cp1252"), "not UTF-8 or UTF-16"),
        (TEXTS["english"].encode("utf-32"), "not UTF-8 or UTF-16"),
        (TEXTS["english"].encode("utf-16")[:-1], "not UTF-8 or UTF-16"),
        (b"plain text " * 9 + b"\0", "not UTF-8 or UTF-16"),
        (bytes(range(256)), "not UTF-8 or UTF-16"),
        (b"too short", "has 2 tokens"),
        (" ".join(map(str, range(50))).encode(), "occurs twice"),
    ],
    ids=range(10),
)
def test_unusable_files(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(TextError, match=message):
        tokenise(read_text(tmp_path / "text"))


@pytest.mark.parametrize(
    "words",
    [
        ["हम", "किताब", "पढ़ते", "।"],
        ["كِتَابٌ", "جميل"],
        ["می\u200cخواهم", "."],  # noqa: RUF001
        ["q\u0301uo", "本", "書"],
    ],
    ids=["hindi", "arabic", "persian", "latin and chinese"],
)
def test_combining_marks_stay_in_their_words(words):
    assert split_words(" ".join(words)) == words


def test_default_text_repeats_no_paragraph():
    paragraphs = default_text().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000
