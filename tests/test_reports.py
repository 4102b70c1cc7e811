"""The pages in a real browser, with names and labels that try to be markup and formulas."""

import csv
import shutil
from xml.etree import ElementTree

import pytest
from helpers import sensors
from playwright.sync_api import sync_playwright

from flwr_iot import Config, inspect, simulate, study
from flwr_iot.reports.tables import Table

SCRIPT, FORMULA, MATH = "</text><script>alert(1)</script>", "=HYPERLINK(1)", r"_$\bad{$ 50%"
FRAME = (
    sensors(1500)
    .drop(columns=["level", "watts"])
    .replace({"Fault": SCRIPT, "ok": MATH, "north": FORMULA})
    .rename(columns={"heat": "<img src=x>", "state": "<b>"})
)
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


def opened(browser, folder):
    """Return the page's text and figures, having checked that it is whole, quiet and offline."""
    page, events, address = browser.new_page(), [], (folder / "report.html").as_uri()
    for kind in ("console", "pageerror", "dialog", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    page.goto(address)
    assert [event for event in events if not str(event).startswith("data:")] == [address]
    assert page.locator("script, img, b").count() == 0
    figures = {
        figure.get_attribute("id"): figure.locator("svg").bounding_box() for figure in page.locator("figure").all()
    }
    for name, box in figures.items():
        assert min(box["width"], box["height"]) > 100
        assert ElementTree.parse(folder / f"figures/{name}.svg").getroot().tag.endswith("svg")
        assert (folder / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    for path in folder.rglob("*.csv"):
        assert not [
            cell for row in csv.reader(path.read_text().splitlines()) for cell in row if cell.startswith(("=", "@"))
        ]
    return page.locator("body").text_content(), set(figures)


def test_a_runs_report(browser, tmp_path):
    simulate(
        Config(
            data=FRAME,
            target="<b>",
            client_column="site",
            strategy="best-local",
            dropout=0.3,
            rounds=4,
            engine="local",
            out=tmp_path,
        )
    )
    text, figures = opened(browser, tmp_path)
    assert {
        "learning-curve",
        "precision-recall",
        "confusion",
        "client-rows",
        "client-scores",
        "winners",
        "attendance",
    } <= figures
    assert all(words in text for words in (SCRIPT, FORMULA, MATH, "<img src=x>", "Leak audit", "Settings"))
    assert "synthetic" not in text.lower()


def test_a_synthetic_regression_with_many_clients(browser, tmp_path):
    simulate(Config(task="power", clients=1000, rounds=1, engine="local", out=tmp_path))
    text, figures = opened(browser, tmp_path)
    assert {"predicted-actual", "client-targets"} <= figures
    assert "SYNTHETIC" in text
    assert "flwr-iot fetch power" in text
    assert all("synthetic data" in path.read_text() for path in tmp_path.glob("figures/*.svg"))


def test_an_inspection(browser, tmp_path):
    inspect(Config(data=FRAME, target="<b>", clients=5, out=tmp_path))
    text, figures = opened(browser, tmp_path)
    assert {"features-1", "client-classes"} <= figures
    assert "equal rows kept together" in text


def test_a_studys_report(browser, tmp_path):
    study("uppsala", tmp_path, quick=True)
    text, figures = opened(browser, tmp_path)
    assert {"1-features-1", "1-curves-1", "2-clients", "3-final-1"} <= figures
    assert all(words in text for words in ("SYNTHETIC", "too few seeds", "MB sent"))


def test_latex_keeps_text_as_text():
    latex = Table("t", "", ["a"], [[r"[1]\input{x} 5% & $_^~#"]]).files()["tables/t.tex"].decode()
    assert r"{[}1{]}\textbackslash{}input\{x\} 5\% \& \$\_\textasciicircum{}\textasciitilde{}\# \\" in latex
