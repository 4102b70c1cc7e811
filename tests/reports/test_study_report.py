"""A study of eight methods over three seeds, as a paper and its readers need it."""

import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import sensors

from flwr_iot.studies.progress import COSTS, mean_curve
from flwr_iot.studies.report import study_report
from flwr_iot.studies.styles import places_of

RATES = {f"rate {lr:g}": {"lr": lr} for lr in (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 3e-2, 1e-2)}
METHODS = {"a method whose name is as long as a sentence": {"lr": 1e-6}} | RATES
PLAN = {
    "seeds": 3,
    "settings": {"target": "watts", "strategy": "fedavg", "clients": 2, "rounds": 3, "score_clients": False},
    "experiment": [
        {"title": "Rates", "methods": METHODS, "cases": {"The only table there is": {}}, "baselines": ["centralised"]},
        {"title": "Again", "methods": {name: RATES[name] for name in ("rate 0.01", "rate 1e-05")}},
    ],
}  # fmt: skip


@pytest.fixture(scope="module")
def result(study, tmp_path_factory):
    return study(PLAN, tmp_path_factory.mktemp("study"), sensors(600))


@pytest.fixture(scope="module")
def best(result):
    return (
        result.frame.query("experiment == 'Rates' and method != 'centralised'").groupby("method")["mae"].mean().idxmin()
    )


def test_the_best_method_is_named_and_marked(opened, result, best):
    rates = opened(result.folder).locator("section").first
    assert all(words in rates.text_content() for words in (f"the best method is {best},", "A lower MAE is better"))
    assert rates.locator("table").first.locator(".best td:first-child").all_text_contents() == [f"{best} best"]
    assert pd.read_csv(result.folder / "tables/1-headline.csv").query("Best == 'yes'")["Method"].tolist() == [best]
    assert rf"\textbf{{{best}}}" in (result.folder / "tables/1-headline.tex").read_text()
    assert f"{best} (best)" in (result.folder / "figures/1-final-1.svg").read_text()


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({"a": [5, 6, 7], "b": [4, 5.1, 5.9]}, "is b, with MAE 5.00 ± 2.37. Its lead over the next, a, is clear."),
        ({"a": [5, 6, 7], "b": [6, 4, 7]}, "Its lead over the next, a, is within noise."),
        ({"a": [5, 6, 7], "b": [7, 6, 5]}, "are a, b, in a tie"),
        ({"a": [5, 6, 7], "failed once": [1, 1], "centralised": [1, 2, 3]}, "method is a,"),
    ],
)
def test_a_lead_is_judged_and_only_whole_methods_compete(result, scores, words):
    rows = [(method, seed, mae) for method, own in scores.items() for seed, mae in enumerate(own)]
    frame = pd.DataFrame(rows, columns=["method", "seed", "mae"]).assign(case="", metric="mae", split="time")
    (line,) = replace(result.comparisons[0], frame=frame).best_lines()
    assert words in line
    assert "different test rows" not in line
    mixed = frame.assign(split=np.where(frame["method"] == "a", "time", "random"))
    assert "different test rows" in replace(result.comparisons[0], frame=mixed).best_lines()[0]


def test_on_a_phone_every_verdict_is_in_sight(opened, result):
    page = opened(result.folder, 360)
    page.get_by_text("Every pair of methods").first.click()
    verdicts = page.locator("section").first.locator("td", has_text=re.compile("^(better|worse|within noise)$"))
    edges = verdicts.evaluate_all("all => all.map(cell => cell.getBoundingClientRect().right)")
    assert len(edges) == 8 + 9 * 8 // 2
    assert max(edges) <= page.evaluate("document.documentElement.scrollWidth") == 360


def test_printing_cuts_no_column(opened, result):
    page = opened(result.folder, 688)
    page.emulate_media(media="print")
    assert page.locator("table").evaluate_all("all => all.every(table => table.checkVisibility())")
    assert page.evaluate("document.documentElement.scrollWidth") == 688


@pytest.mark.parametrize("name", ["headline", "metrics", "pairs"])
def test_a_table_has_one_precision(result, name):
    table = pd.read_csv(result.folder / f"tables/1-{name}.csv", dtype=str).filter(regex="MAE|RMSE|R²|Difference")
    assert len({len(places) for places in re.findall(r"\.(\d+)", table.to_csv())}) == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_a_table_goes_into_a_paper_with_booktabs(result, tmp_path):
    if subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs LaTeX's booktabs")
    latex = (result.folder / "tables/1-headline.tex").read_text()
    assert all(
        part in latex for part in ("\n\\toprule", "\n\\bottomrule", r"\caption{Rates: Final scores. A lower MAE")
    )
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{latex}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "a.tex"], cwd=tmp_path, capture_output=True, check=True)
    assert "tab:1-headline" in (tmp_path / "a.aux").read_text()


def legend_colours(path):
    legend = next(group for group in ElementTree.parse(path).iter() if group.get("id") == "legend_1")
    colours = [re.search("stroke: (#[0-9a-f]+)", line[0].get("style"))[1] for line in legend[::2]]
    return dict(zip(("".join(text.itertext()).strip() for text in legend[1::2]), colours, strict=True))


def test_each_method_keeps_a_colour_of_its_own(result):
    first, *others = (
        legend_colours(result.folder / f"figures/{name}-1.svg") for name in ("1-curves", "1-by-time", "2-by-bytes")
    )
    assert len(set(first.values())) == len(METHODS)
    assert all(colours and colours.items() <= first.items() for colours in others)


def test_methods_that_meet_never_share_a_look():
    experiments = [[f"m{each}" for each in range(first, first + size)] for first, size in ((0, 8), (6, 9), (12, 25))]
    places = places_of(experiments)
    assert all(len({places[method] for method in methods}) == len(methods) for methods in experiments)


def test_figures_come_as_pdf_with_fonts_that_publishers_take(result):
    for path in result.folder.glob("figures/*.svg"):
        pdf = path.with_suffix(".pdf").read_bytes()
        assert b"/CIDFontType2" in pdf
        assert b"/Type3" not in pdf


@pytest.mark.parametrize("cost", COSTS[:2], ids=lambda cost: cost.name)
def test_a_curve_runs_along_what_was_spent_so_far(result, cost):
    runs = [run for run in result.comparisons[1].runs if run.entry.method == "rate 0.01"]
    logs = np.array([run.results.rounds[[cost.column, "mae"]] for run in runs])
    curve = mean_curve(runs, "mae", cost)
    assert curve["x"].to_numpy() * cost.unit == pytest.approx(logs[:, :, 0].cumsum(axis=1).mean(axis=0))
    assert curve["mean"].to_numpy() == pytest.approx(logs[:, :, 1].mean(axis=0))


def test_energy_is_drawn_where_the_rounds_count_joules(result, monkeypatch):
    assert not list(result.folder.glob("figures/*energy*"))
    for run in result.comparisons[1].runs:
        monkeypatch.setattr(run.results, "rounds", run.results.rounds.assign(joules=40.0))
    files = study_report(replace(result, comparisons=result.comparisons[1:]))
    assert all(words in files["figures/2-by-energy-1.svg"] for words in (b"Energy in joules", b">120<"))
