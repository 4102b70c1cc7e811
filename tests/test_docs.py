"""Runs the manual's commands and examples, page by page.

A block of `text` is what the block before it must print, with figures near those shown. Commands with no such block run
on small synthetic tables and for few rounds. A block whose fence names a file is saved as that file.
"""

import doctest
import importlib
import re
import runpy
import shlex
from itertools import pairwise

import numpy as np
import pytest
from helpers import ROOT, sensors
from typer.testing import CliRunner

from flwr_iot.cli import app
from flwr_iot.datasets.known import KNOWN_TABLES
from flwr_iot.studies import plan, trials

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml|text) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHORTENED = {"run": ["--engine", "local", "--rounds", "2"], "study": ["--quick"]}
FIGURE = re.compile(r"(-?\d[\d,]*(?:\.\d+)?)")


def figure(text):
    return float(text.replace(",", ""))


def is_printed(line, output):
    """Whole numbers must be the same. The others differ a little between processors."""
    words = FIGURE.split(" ".join(line.split()))
    shown = [pytest.approx(figure(each), rel=0.05, abs=0.03) if "." in each else figure(each) for each in words[1::2]]
    found = re.finditer(FIGURE.pattern.join(map(re.escape, words[::2])), " ".join(output.split()))
    return any(list(map(figure, match.groups())) == shown for match in found)


def test_a_figure_that_is_far_off_is_not_taken_for_printed():
    assert is_printed("F1 is 0.97 in  12 rounds", "So F1 is 0.96 in 12 rounds.")
    assert not is_printed("F1 is 0.97 in 12 rounds", "F1 is 0.9 in 12 rounds")
    assert not is_printed("F1 is 0.97 in 12 rounds", "F1 is 0.97 in 13 rounds")


def printed_by(lines, shortened):
    output = ""
    for line in lines:
        program, command, *words = shlex.split(line.replace("python run_sim.py", "flwr-iot run"), comments=True)
        result = CliRunner().invoke(app, [command, *shortened.get(command, []), *words], catch_exceptions=False)
        assert (program, result.exit_code) == ("flwr-iot", 0), result.output
        output += result.output
    return output


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_commands_and_examples(page, tmp_path, monkeypatch, capsys, no_ray):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan, "QUICK_SEEDS", 1)
    monkeypatch.setattr(trials, "QUICK_ROUNDS", 1)
    sensors().to_csv("sensors.csv", index=False)
    KNOWN_TABLES["power"].stand_in(np.random.default_rng(0))[:600].to_csv("power.csv", index=False)
    for (language, name, code), (following, _, shown) in pairwise([*BLOCK.findall(page.read_text()), ("", "", "")]):
        output = ""
        if name:
            (tmp_path / name).write_text(code)
        elif language == "python":
            exec(code, {})
            output = capsys.readouterr().out
        elif language == "sh":
            output = printed_by(code.splitlines(), {} if following == "text" else SHORTENED)
        for line in shown.splitlines() if following == "text" else ():
            assert is_printed(line, output), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def test_the_references_are_those_of_the_code():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text() == text, "Run python docs/generate.py"


@pytest.mark.parametrize(
    "module",
    [
        "clients.rebalancing.rebalancer", "datasets.dataset", "datasets.synthetic_fleet", "datasets.blurring",
        "datasets.wild",
    ],
)  # fmt: skip
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"flwr_iot.{module}"))
    assert attempted > failed == 0
