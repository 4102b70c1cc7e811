"""Runs the manual's commands and examples, page by page, on small synthetic tables and for few rounds."""

import doctest
import importlib
import re
import shlex

import numpy as np
import pytest
from helpers import ROOT, sensors
from typer.testing import CliRunner

from flwr_iot.cli import app
from flwr_iot.datasets import TASKS
from flwr_iot.studies import plan, tasks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TABLES = {
    "Train_Test_IoT_Modbus.csv": "modbus",
    "Train_Test_IoT_Weather.csv": "weather",
    "power.csv": "power",
    "data/power.csv": "power",
}
SHORTENED = {"run": ["--engine", "local", "--rounds", "2"], "study": ["--quick"]}


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_commands_and_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plan, "QUICK_SEEDS", 1)
    monkeypatch.setattr(tasks, "QUICK_ROUNDS", 1)
    (tmp_path / "data").mkdir()
    sensors().to_csv("sensors.csv", index=False)
    for name, task in TABLES.items():
        TASKS[task].stand_in(np.random.default_rng(0))[:600].to_csv(name, index=False)
    for language, code in BLOCK.findall(page.read_text()):
        if language == "toml":
            (tmp_path / "study.toml").write_text(code)
        elif language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            program, command, *words = shlex.split(line.replace("python run_sim.py", "flwr-iot run"), comments=True)
            result = CliRunner().invoke(app, [command, *SHORTENED.get(command, []), *words], catch_exceptions=False)
            assert (program, result.exit_code) == ("flwr-iot", 0), result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("module", ["clients.rebalancing.rebalancer", "datasets.dataset"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"flwr_iot.{module}"))
    assert attempted > failed == 0
