"""A fleet's report as its reader meets it: followed by links, searched, printed, on a phone and in the dark."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from flwr_iot import Config, simulate
from flwr_iot.datasets.synthetic_fleet import fleet

DEVICES = 24
PRINTED_WIDTH = 688  # A4, less its margins


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pumps = fleet(np.random.default_rng(0), devices=DEVICES, rows=600, shifted="flow").drop(columns="cause")
    row, pump = pumps.index % 600, pumps.index // 600
    short, long = (row - pump % 5).isin(range(548, 553)), (row - pump % 7).isin(range(572, 588))
    pumps.loc[short | long, ["flow", "label"]] = 300, 1
    settings = {"target": "label", "client_column": "device", "unsupervised": True, "split": "time", "window": 0}
    return simulate(Config(data=pumps, **settings, engine="local", out=tmp_path_factory.mktemp("fleet"))).folder


def in_view(element):
    """Tell whether the middle of an element is on the screen, with nothing over it."""
    return element.evaluate("""element => {
        const box = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def test_every_link_leads_somewhere(opened, folder):
    page = opened(folder)
    targets = set(page.locator("a").evaluate_all("all => all.map(link => link.getAttribute('href'))"))
    anchors = page.locator("[id]").evaluate_all("all => all.map(each => '#' + each.id)")
    assert all(anchors.count(target) == 1 for target in targets if target.startswith("#"))
    files = {str(path.relative_to(folder)) for part in ("figures", "tables") for path in (folder / part).iterdir()}
    assert {target for target in targets if not target.startswith("#")} == files
    assert page.locator("nav a").all_text_contents() == ["Verdict", *page.locator("h2").all_text_contents()]
    page.locator("nav").get_by_text("Alarms").click()
    assert in_view(section(page, "Alarms").locator("h2"))


def test_a_device_leads_to_its_folded_timeline_and_to_its_alarms(opened, folder):
    page, alarms = opened(folder), pd.read_csv(folder / "tables/alarms.csv")
    links = section(page, "Devices").locator("tbody tr").last.locator("a")
    name = links.first.text_content()
    heading = page.locator(".timeline h3", has_text=name)
    assert not heading.is_visible()
    links.first.click()
    assert in_view(heading)
    links.last.click()
    starts = page.locator(":target td:first-child")
    assert in_view(starts.first)
    assert starts.all_text_contents() == sorted(alarms.loc[alarms["Device"] == name, "Start"])


def test_alarms_can_be_read_in_time_order(opened, folder):
    longest = pd.read_csv(folder / "tables/alarms.csv")
    by_time = section(opened(folder), "Alarms").locator("details td:nth-child(2)").all_text_contents()
    assert by_time == longest["Start"].sort_values(key=pd.to_datetime).tolist() != longest["Start"].tolist()


def test_a_search_finds_the_last_row_below_a_header_that_stays(opened, folder):
    page = opened(folder)
    devices = section(page, "Devices")
    last = devices.locator("tbody tr").last.locator("td").first
    devices.evaluate("section => getSelection().collapse(section.querySelector('tbody'))")
    assert page.evaluate("name => window.find(name)", last.text_content())
    assert last.evaluate("cell => cell.contains(getSelection().anchorNode)")
    last.scroll_into_view_if_needed()
    assert devices.locator(".scroll").evaluate("box => box.scrollTop") > 0
    assert in_view(last)
    assert in_view(devices.locator("th").first)


def test_a_printed_page_has_every_row_column_and_timeline(opened, folder):
    page = opened(folder, PRINTED_WIDTH, color_scheme="dark")
    page.emulate_media(media="print")
    visible = "all => all.filter(each => each.checkVisibility()).length"
    assert page.locator(".timeline").evaluate_all(visible) == DEVICES
    assert page.locator(".table tr").evaluate_all(visible) == page.locator(".table tr").count()
    cut = "all => all.filter(box => box.scrollWidth > box.clientWidth || box.scrollHeight > box.clientHeight).length"
    assert page.locator(".table .scroll").evaluate_all(cut) == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PRINTED_WIDTH
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"


def test_on_a_phone_a_devices_name_stays_beside_its_figures(opened, folder):
    devices = section(opened(folder, 390), "Devices")
    cells = devices.locator("tbody tr").first.locator("td")
    cells.last.scroll_into_view_if_needed()
    assert devices.locator(".scroll").evaluate("box => box.scrollLeft") > 0
    assert in_view(cells.first)


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_the_page_and_its_figures_follow_the_readers_scheme(opened, folder, scheme, is_dark):
    page = opened(folder, color_scheme=scheme)
    for part in (".verdict", ".table", ".timeline", "figure svg"):
        shades = np.asarray(Image.open(io.BytesIO(page.locator(part).first.screenshot())).convert("L"), float)
        assert (np.median(shades) < 64) == is_dark
        assert np.abs(shades - np.median(shades)).max() > 150


def test_the_verdict_explains_its_score(opened, folder):
    assert "F1 runs from 0 to 1" in opened(folder).locator(".verdict").text_content()
