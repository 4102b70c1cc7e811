"""The pages in a real browser, and the terminal, with names and labels that try to be markup and formulas."""

import csv
import json
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import sensors

from flwr_iot import Config, Results, inspect, simulate, terminal
from flwr_iot.datasets.synthetic_fleet import fleet
from flwr_iot.reports.run import run_report
from flwr_iot.reports.scores import verdict_of
from flwr_iot.reports.tables import MOST_ROWS_SHOWN, TextTable
from flwr_iot.reports.timelines import MOST_TIMELINES, spans, trace

SCRIPT, FORMULA, MATH, IMAGE = "</text><script>alert(1)</script>", "=HYPERLINK(1)", r"_$\bad{$ 50%", '"><img src=x>'
CONTROL = "red\x1b[31m\u202e 泵"
ROWS = (
    sensors(1500)
    .drop(columns=["level", "watts"])
    .replace({"Fault": SCRIPT, "ok": MATH, "north": FORMULA})
    .rename(columns={"heat": IMAGE, "state": "<b>"})
)
PUMPS = (
    fleet(np.random.default_rng(0), devices=4, rows=1200, shifted="flow")
    .drop(columns="cause")
    .replace({"pump-01": SCRIPT, "pump-02": FORMULA, "pump-03": CONTROL})
    .rename(columns={"flow": IMAGE})
)
LATE = (PUMPS.index % 1200).isin(range(1120, 1160))
PUMPS.loc[LATE, [IMAGE, "label"]] = 300, 1


def run(folder, **settings):
    return simulate(Config(**settings, engine="local", out=folder))


def table(folder, name):
    return pd.read_csv(folder / f"tables/{name}.csv", dtype=str, keep_default_na=False)


def printed(show, result):
    with terminal.console.capture() as captured:
        show(result)
    return captured.get()


@pytest.fixture(scope="module")
def pumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pumps")
    return run(folder, data=PUMPS, target="label", client_column="device", unsupervised=True)


class Opened:
    """A page as a phone shows it, checked to be whole, quiet and offline."""

    def __init__(self, browser, folder):
        page, events = browser.new_page(viewport={"width": 390, "height": 800}), []
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        page.goto(address := (folder / "report.html").as_uri())
        assert [event for event in events if not str(event).startswith("data:")] == [address]
        assert page.locator("script, img, b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        self.text = page.locator("body").text_content()
        self.sections, self.timelines = (page.locator(each).all_text_contents() for each in ("h2", ".timeline h3"))
        self.verdict = " ".join(page.locator(".verdict p").all_text_contents())
        self.figures = set(page.locator("figure").evaluate_all("all => all.map(figure => figure.id)"))
        page.close()
        assert not re.search(r"\b(None|nan)\b", self.text)
        for name in self.figures:
            assert ElementTree.parse(folder / f"figures/{name}.svg").getroot().tag.endswith("svg")
            assert (folder / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        for path in folder.glob("tables/*.csv"):
            assert path.with_suffix(".tex").exists()
            assert not [cell for row in csv.reader(path.open()) for cell in row if cell.startswith(("=", "@"))]


class TestAFleet:
    def test_the_page_opens_with_the_verdict_and_names_each_device(self, browser, pumps):
        page, summary = Opened(browser, pumps.folder), pumps.summary
        assert page.verdict.startswith(summary["verdict_text"])
        assert page.sections[:3] == ["Devices", "Timelines", "Alarms"]
        assert len(page.timelines) == 4
        assert all(words in page.text for words in (SCRIPT, FORMULA, IMAGE, "red[31m 泵", summary["split_explanation"]))
        assert "synthetic" not in page.text.lower()

    def test_the_comparison_is_the_summarys(self, pumps):
        shown = table(pumps.folder, "scores").set_index("Model")["F1"]
        for label, arm in (("Federated", "federated"), ("Each device alone", "alone"), ("All rows pooled", "pooled")):
            assert shown[label] == f"{pumps.summary['comparison'][arm]['f1']:.3f}"

    def test_the_episodes_agree_with_the_counts_and_name_the_shifted_sensor(self, pumps):
        episodes, counts = table(pumps.folder, "alarms"), pumps.summary["alarms"]
        assert len(episodes) == counts["episodes"] == table(pumps.folder, "devices")["Alarms"].astype(int).sum()
        assert (episodes["Truth"] == "false").sum() == counts["false_alarms"]
        real = episodes[episodes["Truth"] == "incident"]
        assert real["Driven by"].str.startswith(IMAGE).mean() >= 0.75
        assert pd.to_datetime(episodes["Start"]).between(PUMPS["time"][1080], PUMPS["time"].max()).all()

    def test_the_terminal_ends_with_the_comparison_and_the_verdict(self, pumps):
        text, summary = printed(terminal.show_results, pumps), pumps.summary
        parts = [summary["split_explanation"], "Each device alone", "incidents caught", summary["verdict_text"]]
        assert sorted(parts, key=text.index) == parts
        assert "\u202e" not in text
        assert len(text.splitlines()) < 25

    def test_a_narrow_terminal_loses_columns_and_wraps_no_row(self, pumps, monkeypatch):
        monkeypatch.setattr(terminal.console, "width", 60)
        text = printed(terminal.show_results, pumps)
        assert "Baseline: always anomalous" in text
        assert "Average precision" not in text

    @pytest.mark.parametrize("kept", [(), ("holdout", "per_client", "alarms", "synthetic")])
    def test_a_summary_alone_makes_a_report(self, browser, pumps, tmp_path, kept):
        summary = {name: pumps.summary[name] for name in ("headline", *kept)}
        for name, content in run_report(summary, Results(pumps.folder)).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        page = Opened(browser, tmp_path)
        assert ("Devices" in page.sections) == ("incidents caught" in page.text) == bool(kept)
        assert not {"Timelines", "Leak audit"} & set(page.sections)


def test_a_verdict_is_qualified_by_the_audits_findings():
    summary = {"headline": "f1", "holdout": {"f1": 0.9}, "audit": {"findings": []}}
    assert "doubt" not in verdict_of(summary).detail
    assert "doubt" in verdict_of(summary | {"audit": {"findings": ["A leak."]}}).detail


def test_thinning_keeps_a_lone_row():
    lone = np.arange(1_000_000) == 500_123
    assert spans(lone) == "M500 0H504V100H500z"
    assert len(path := trace(lone.astype(float), 0, 1)) < 3000
    assert " -88 " in path


def test_with_no_labels_the_alarms_are_listed_and_no_accuracy_is_claimed(browser, tmp_path):
    results = run(tmp_path, data=PUMPS.drop(columns="label"), client_column="device", unsupervised=True)
    page = Opened(browser, tmp_path)
    assert len(table(tmp_path, "alarms")) == results.summary["alarms"]["episodes"] > 0
    for text in (page.text, printed(terminal.show_results, results)):
        assert "claims no accuracy" in text
        assert not re.search("F1|Accuracy|incident|false episode|audit passed", text)


def test_random_rows_have_no_timelines_and_no_incidents(browser, tmp_path):
    settings = {"strategy": "best-local", "dropout": 0.3, "rounds": 4, "split": "random", "compare": False}
    run(tmp_path, data=ROWS, target="<b>", client_column="site", **settings)
    page = Opened(browser, tmp_path)
    assert {"learning-curve", "precision-recall", "confusion", "client-scores", "winners", "attendance"} <= page.figures
    assert all(words in page.text for words in (SCRIPT, FORMULA, MATH, IMAGE, "Leak audit", "Settings"))
    assert not page.timelines
    assert "not compared" in page.verdict
    assert not re.search("incident|episode", page.text)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"split": "client"}, "had never seen it"), ({"split": "time", "clients": 1}, "One client")],
)
def test_each_device_has_a_timeline_however_it_was_tested(browser, tmp_path, settings, words):
    run(tmp_path, data=PUMPS, target="label", client_column="device", rounds=1, window=0, **settings)
    page = Opened(browser, tmp_path)
    assert len(page.timelines) == 4
    assert words in page.text


def test_many_test_only_devices_with_one_target_each(browser, tmp_path):
    pumps = fleet(np.random.default_rng(0), devices=MOST_TIMELINES + 15, rows=30).drop(columns=["cause", "label"])
    known, new = pumps[:300], pumps[300:].assign(flow=lambda rows: rows["flow"].where(rows.index % 30 == 29))
    run(tmp_path, data=known, test_data=new, target="flow", client_column="device", rounds=1, compare=False)
    page = Opened(browser, tmp_path)
    assert len(page.timelines) == MOST_TIMELINES
    assert f"first {MOST_TIMELINES} of {MOST_TIMELINES + 5}" in page.text
    assert {"predicted-actual", "client-targets"} <= page.figures


def test_synthetic_data_says_so_everywhere_and_a_methods_own_metrics_are_drawn(browser, tmp_path):
    results = run(tmp_path, task="power", clients=300, rounds=2, epsilon=8)
    page = Opened(browser, tmp_path)
    assert all(words in page.text for words in ("SYNTHETIC", "flwr-iot fetch power", "ε = 8"))
    assert "SYNTHETIC" in printed(terminal.show_results, results)
    for pattern in ("figures/*.svg", "tables/*"):
        assert all("synthetic" in path.read_text().lower() for path in tmp_path.glob(pattern))
    assert "own-metrics" in page.figures
    assert table(tmp_path, "own-metrics")["Metric"].tolist() == ["clip"]
    assert len(table(tmp_path, "devices")) == 300


def test_many_classes(browser, tmp_path):
    label = np.arange(3000) % 300
    rows = pd.DataFrame({"x": label + np.random.default_rng(0).normal(size=3000), "kind": [f"k{n}" for n in label]})
    results = run(tmp_path, data=rows, target="kind", clients=2, rounds=1, split="time")
    assert "100 commonest of 300" in Opened(browser, tmp_path).text
    assert len(table(tmp_path, "classes")) == 300
    assert "k17" not in printed(terminal.show_results, results).replace("'k17'", "")


def test_an_inspection_shows_each_check(browser, tmp_path):
    marked = PUMPS.assign(change=PUMPS["label"].diff().fillna(0).abs())
    inspection = inspect(Config(data=marked, target="label", client_column="device", out=tmp_path))
    assert {"features-1", "client-classes"} <= Opened(browser, tmp_path).figures
    checks = dict(table(tmp_path, "audit").to_numpy())
    assert checks["Columns that look like a second label"] == "change"
    assert float(checks["Score of copying a neighbour, with a random split"].rstrip("%")) > 80
    assert "equal rows kept together" in printed(terminal.show_inspection, inspection)


def test_an_inspection_says_when_it_draws_a_sample(tmp_path):
    inspect(Config(data=PUMPS[["device", "speed", "current"]], target="current", client_column="device", out=tmp_path))
    assert "A random sample of 3,000 of the 4,800 rows." in (tmp_path / "report.html").read_text()


def test_an_inspection_needs_no_labels(browser, tmp_path):
    inspection = inspect(Config(data=PUMPS.drop(columns="label"), client_column="device", out=tmp_path))
    assert Opened(browser, tmp_path).figures == {"features-1", "client-rows"}
    assert json.loads((tmp_path / "inspection.json").read_text())["target"] is None
    assert "With no labels" in printed(terminal.show_inspection, inspection)


def test_a_study_shows_its_sweeps_bytes_and_budgets(browser, study, tmp_path):
    swept = {"methods": {"swept": {"sweep": {"lr": [1e-7, 0.05]}}, "int8": {"compress": "int8"}}}
    private = {"methods": {"open": {}, "strict": {"epsilon": 2}, "loose": {"epsilon": 8}}}
    settings = {"target": "<b>", "clients": 3, "rounds": 2, "score_clients": False}
    experiments = [swept | {"baselines": ["alone", "centralised"], "show_data": True}, private]
    result = study({"seeds": 2, "settings": settings, "experiment": experiments}, tmp_path, ROWS)
    page = Opened(browser, tmp_path)
    assert {"1-features-1", "1-curves-1", "1-final-1", "1-bytes-1", "2-epsilon-1"} <= page.figures
    assert not {"1-epsilon-1", "2-bytes-1"} & page.figures
    assert table(tmp_path, "1-sweeps").to_numpy().tolist() == [["swept", "lr", "1e-07, 0.05", "0.05 (2 seeds)"]]
    assert all(words in (tmp_path / "figures/2-epsilon-1.svg").read_text() for words in ("ROC AUC", "open, no privacy"))
    assert all(words in printed(terminal.show_study, result) for words in ("False alarms", "0.05 (2 seeds)"))


def test_a_study_of_a_regression_and_one_without_labels(browser, study, tmp_path):
    power = {"settings": {"task": "power", "rounds": 2, "score_clients": True}, "methods": {"four": {}}}
    PUMPS.drop(columns="label").to_csv(path := tmp_path.with_name(f"{tmp_path.name}.csv"), index=False)
    unlabelled = {"settings": {"data": str(path), "client_column": "device", "unsupervised": True}}
    study({"seeds": 1, "experiment": [power, unlabelled | {"baselines": ["alone"]}]}, tmp_path)
    page = Opened(browser, tmp_path)
    assert {"1-curves-1", "1-clients"} <= page.figures
    assert {"MAE", "RMSE", "Data"} <= set(table(tmp_path, "1-headline"))
    assert list(table(tmp_path, "2-headline")) == ["Method", "Alarm episodes"]


def test_latex_keeps_text_as_text():
    latex = TextTable("t", "", ["a"], [[r"[1]\input{x} 5% & $_^~#"], ["é--泵\n"]]).files()["tables/t.tex"].decode()
    assert r"{[}1{]}\textbackslash{}input\{x\} 5\% \& \$\_\textasciicircum{}\textasciitilde{}\# \\" in latex
    assert r"\'{e}-{}-{[}U+6CF5{]}  \\" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_compiles_whatever_the_names_hold(pumps, tmp_path):
    points = [*range(0x600), *range(0x1E00, 0x2200), 0x6CF5, 0xD800, 0xFB01, 0xFEFF, 0xFF05, 0xFFFF, 0x1F600]
    names = ["".join(map(chr, points[first : first + 16])) for first in range(0, len(points), 16)]
    names += ["[1]", "*", "", "泵" * 100_000, "^^5c", *["again"] * MOST_ROWS_SHOWN]
    hostile = TextTable("t", "", ["[a", "b"], [[name, name[:1]] for name in names]).files(synthetic=True)
    tables = [hostile["tables/t.tex"], *(path.read_bytes() for path in pumps.folder.glob("tables/*.tex"))]
    source = rb"\documentclass{article}\begin{document}" + b"\n\n".join(tables) + rb"\end{document}"
    (tmp_path / "all.tex").write_bytes(source)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "-draftmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Missing character" not in (tmp_path / "all.log").read_text(errors="replace")


def test_preloading_loads_the_report_and_no_scipy():
    code = "import sys, flwr_iot.reports as r; r.preload(); print({'matplotlib', 'scipy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "{'matplotlib'}\n"
