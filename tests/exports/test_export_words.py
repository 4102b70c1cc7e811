"""The ONNX export takes a cell for the same word as the reader does, and users' names stay text in both forms."""
# ruff: noqa: RUF001

import unicodedata

import numpy as np
import pandas as pd
from export_support import Header, feeds, session_of, train
from helpers import sensors

from flwr_iot import export, predict
from flwr_iot.datasets.reading.cells import level, word
from flwr_iot.exports.word_patterns import pattern_for
from flwr_iot.models.onnx_nodes import DOUBLE, STRING, Graph

WORDS = [
    "groß", "m³/h", "3", "-12", "0", "3.5", "Straße 1", "İstanbul", "ΟΔΟΣ", "ﬁnal", "℃", "½ load", "Việt", "Växjö",
    "µΩ", "№ 5", "㎥", "a.*[b](c)|\\d$", "😀", "Maßstab", "泵",
]  # fmt: skip
SPACES = [" ", "  ", "\t", "\xa0", "\u3000"]


def spellings(text):
    forms = [text, *(unicodedata.normalize(form, text) for form in ("NFD", "NFKC"))]
    cased = [change(form) for form in forms for change in (str, str.upper, str.lower, str.casefold, str.title)]
    spaced = [space + text.replace(" ", space) + space for space in SPACES]
    return [*cased, *spaced, *(text + end for end in (".0", ".00", ".01", ".", "s")), text[1:], text[::-1]]


def matches(levels, cells):
    """Return, for each cell, whether ONNX Runtime takes it for each level."""
    graph = Graph(["cells"])
    graph.input("cells", STRING)
    found = [graph.cast(graph("RegexFullMatch", "cells", pattern=pattern_for([each]))) for each in levels]
    graph.output("found", graph("Concat", *found, axis=0), DOUBLE, "all")
    (flags,) = session_of(graph.model("test").SerializeToString()).run(None, {"cells": np.array(cells, object)})
    return flags.reshape(len(levels), -1).T > 0


def test_a_pattern_matches_the_cells_of_its_level_and_no_others():
    cells, levels = [cell for text in WORDS for cell in spellings(text)], sorted(set(map(level, WORDS)))
    expected = np.array(list(map(level, cells)), object)[:, None] == np.array(levels, object)
    wrong = np.argwhere(matches(levels, cells) != expected)
    assert [ascii((cells[cell], levels[place])) for cell, place in wrong] == []
    assert 0.4 < expected.any(axis=1).mean() < 0.9


def test_long_and_tangled_words_stay_within_what_onnx_runtime_compiles():
    words = ["i" * 250, "1" * 249, "ệ" * 250, "q\u0351\u036b\u036a\u0302\u033d" * 3, "long" * 5000]
    assert (matches(list(map(level, words)), [each.upper() for each in words]) == np.eye(len(words))).all()


def test_onnx_matches_predict_on_unicode_words(tmp_path):
    rng = np.random.default_rng(0)
    words = [*WORDS, None, "ERR"]
    kinds = rng.integers(len(words), size=2000)
    switch = rng.choice(["on", "off"], len(kinds))
    frame = pd.DataFrame(
        {"word": [words[kind] for kind in kinds], "switch": switch, "y": kinds + rng.random(len(kinds))}
    )
    settings = {"target": "y", "features": ("word", "switch"), "missing": ("ERR",), "clients": 2, "rounds": 1}
    folder = train(tmp_path / "run", data=frame, split="random", **settings)

    cells = [cell for text in WORDS for cell in spellings(text)] + ["", " N/A ", "ＮＵＬＬ", "none", " err"]
    rows = pd.DataFrame({"word": cells})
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
