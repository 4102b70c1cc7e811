"""The ONNX export takes a cell for the same word as the reader does, and users' names stay text in both forms."""
# ruff: noqa: RUF001

import unicodedata
from collections import defaultdict
from functools import cache

import numpy as np
import pandas as pd
import pytest
from export_support import Header, feeds, session_of, train
from helpers import sensors

from flwr_iot import export, predict
from flwr_iot.datasets.reading.cells import level, word
from flwr_iot.exports.word_patterns import pattern_for
from flwr_iot.models.onnx_nodes import DOUBLE, STRING, Graph

WORDS = [
    "groß", "m³/h", "3", "-12", "0", "3.5", "Straße 1", "İstanbul", "ΟΔΟΣ", "ǰ", "ﬁnal", "it´s", "˚C", "½ load", "Việt",
    "한글", "ｶﾞｽ", "µΩ", "№ 5", "a.*[b](c)|\\d$", "😀", "ᾳδω", "କୋ", "ssssiii...", "ΐ", "ﷺ",
    "ß\u0323", "sṣ",
]  # fmt: skip
SPACES = [" ", "  ", "\t", "\n", "\xa0", "\u2003", "\u3000", "\x1f", "\x85"]
IOTA_SUBSCRIPT = "\u0345"


@cache
def characters():
    """Return the characters that have another spelling, and those that stand for each text."""
    changing, by_text = [], defaultdict(list)
    for each in map(chr, range(0x20000)):
        if (text := unicodedata.normalize("NFKD", each).casefold()) != each:
            by_text[text].append(each)
            changing += [each] * (not "가" <= each <= "힣" or ord(each) % 50 == 0)
    return changing, by_text


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_word(rng):
    pools = [characters()[0], characters()[0], "asiflk013.- ", "\u0301\u0308\u0323\u0327\u030c\u3099"]
    return "".join(pick(rng, pick(rng, pools)) for _ in range(rng.integers(1, 6)))


def respelt(rng, text):
    """Return another spelling, which is mostly the same word and sometimes only nearly."""
    for _ in range(rng.integers(1, 4)):
        start, change = rng.integers(len(text) + 1), rng.integers(8)
        end = start + rng.integers(1, 4)
        part = text[start:end]
        if change < 2:
            part = pick(rng, characters()[1].get(unicodedata.normalize("NFKD", part).casefold(), [part]))
        elif change < 4:
            part = pick(rng, [str.upper, str.lower, str.casefold, str.title])(part)
        elif change == 4:
            text, part = (text := unicodedata.normalize(pick(rng, ["NFC", "NFD", "NFKD"]), text)), text[start:end]
        elif change == 5:
            part = pick(rng, [part[::-1], part[1:], part + random_word(rng)[0]])
        elif change == 6:
            text += pick(rng, [".0", ".00", "．０", ".", ".01", *SPACES])
        else:
            part = pick(rng, SPACES) * int(start == 0) + part.replace(" ", pick(rng, SPACES))
        text = text[:start] + part + text[end:]
    return text


def beyond_the_limit(cell):
    """The manual's limits: a letter of more than four parts, or an iota subscript beside a separate mark."""
    parts = [unicodedata.normalize("NFKD", each) for each in f" {cell}"]
    marks = [unicodedata.combining(each[0]) > 0 for each in parts]
    letters = np.bincount(np.cumsum(np.logical_not(marks)), list(map(len, parts)))
    with_marks = np.bincount(np.cumsum(np.logical_not(marks)), marks) > 0
    return (letters[with_marks] > 4).any() or (IOTA_SUBSCRIPT in "".join(parts) and any(marks))


def matches(levels, cells):
    """Return, for each cell, whether ONNX Runtime takes it for each level."""
    graph = Graph(["cells"])
    graph.input("cells", STRING)
    found = [graph.cast(graph("RegexFullMatch", "cells", pattern=pattern_for([each]))) for each in levels]
    graph.output("found", graph("Concat", *found, axis=0), DOUBLE, "all")
    (flags,) = session_of(graph.model("test").SerializeToString()).run(None, {"cells": np.array(cells, object)})
    return flags.reshape(len(levels), -1).T > 0


@pytest.mark.parametrize("seed", range(4))
def test_a_pattern_matches_the_cells_of_its_level_and_no_others(seed):
    rng = np.random.default_rng(seed)
    words = [text for text in (*WORDS, *(random_word(rng) for _ in range(200))) if level(text)]
    cells = [*words, *(respelt(rng, text) for text in words * 25)]
    cells = [cell for cell in cells if not beyond_the_limit(cell)]
    levels = sorted({level(text) for text in words if not beyond_the_limit(text)})
    expected = np.array(list(map(level, cells)), object)[:, None] == np.array(levels, object)
    wrong = np.argwhere(matches(levels, cells) != expected)
    assert [ascii((cells[cell], levels[place])) for cell, place in wrong] == []
    assert 0.4 < expected.any(axis=1).mean() < 0.9


def test_every_character_that_has_another_spelling():
    cells = [f"x{each}y" for each in characters()[0]]
    for top in range(0, len(cells), 1000):
        some = cells[top : top + 1000]
        assert matches(list(map(level, some)), some).diagonal().all()


def test_long_and_tangled_words_stay_within_what_onnx_runtime_compiles():
    words = ["i" * 250, "1" * 249, "ệ" * 250, "q\u0351\u036b\u036a\u0302\u033d" * 3, "long" * 5000]
    assert (matches(list(map(level, words)), [each.upper() for each in words]) == np.eye(len(words))).all()


def test_onnx_matches_predict_on_random_unicode_words(tmp_path):
    rng = np.random.default_rng(0)
    words = [*WORDS, *(random_word(rng) for _ in range(40)), None, "ERR"]
    kinds = rng.integers(len(words), size=2000)
    switch = rng.choice(["on", "off"], len(kinds))
    frame = pd.DataFrame(
        {"word": [words[kind] for kind in kinds], "switch": switch, "y": kinds + rng.random(len(kinds))}
    )
    settings = {"target": "y", "features": ("word", "switch"), "missing": ("ERR",), "clients": 2, "rounds": 1}
    folder = train(tmp_path / "run", data=frame, split="random", **settings)

    cells = [respelt(rng, text) for text in words[:-2] * 30] + ["", " N/A ", "ＮＵＬＬ", "none", " err"]
    rows = pd.DataFrame({"word": [cell for cell in cells if not beyond_the_limit(cell)]})
    rows["switch"] = rng.choice(["ON", " Yes", "ｔｒｕｅ", "1", "1.0", "oﬀ", "No", "0", "", "n/a"], len(rows))
    session = session_of(export(folder))
    expected = predict(folder, rows).frame["prediction"]
    np.testing.assert_allclose(session.run(["prediction"], feeds(session, rows))[0], expected, rtol=1e-5)
    assert expected.nunique() > 2 * len(WORDS)


def test_users_names_stay_text(tmp_path):
    odd = 'a"b\\ */ /* ??/ %s #error Ωß\u202e {{ 7 * 7 }} \\'
    names = {"heat": odd, "load": "state", "fan": "score", "site": "/Add1", "mode": "é" * 2100}
    frame = sensors(400).drop(columns=["state", "watts"]).rename(columns=names)
    frame = frame.replace({"eco": odd, "low": '*/ "??)\n#error', "high": "groß\\"})
    settings = {"target": "level", "features": tuple(names.values()), "clients": 2, "rounds": 1, "window": 4}
    folder = train(tmp_path / "run", data=frame, **settings)
    expected = predict(folder, frame).frame

    header = Header(export(folder, tmp_path / "model.h").parent)
    assert list(header.words) == list(names.values())
    assert header.words[names["mode"]] == [word(odd), "full power"]
    assert set(header.labels) == set(frame["level"])
    assert (tmp_path / "model.h").read_bytes().isascii()

    session = session_of(export(folder))
    assert [each.name for each in session.get_overridable_initializers()] == ["state_"]
    labels, scores = session.run(["prediction", "score_"], feeds(session, frame))
    assert labels.tolist() == expected["prediction"].tolist()
    np.testing.assert_allclose(scores, expected["score"], rtol=1e-5)
