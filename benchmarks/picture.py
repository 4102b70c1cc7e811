"""Draws docs/report.png: the top of the synthetic fleet's report. It needs Chromium on PATH."""

import io
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from flwr_iot import Config, simulate

PICTURE = Path(__file__).parents[1] / "docs" / "report.png"
WIDTH = 1136


def screenshot(report: Path) -> Image.Image:
    """Return the page from its top to the end of its first section."""
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": WIDTH, "height": 1000}, device_scale_factor=2)
        page.goto(report.as_uri())
        bottom = page.evaluate("document.querySelector('section .table').getBoundingClientRect().bottom")
        return Image.open(io.BytesIO(page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + 6})))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        simulate(Config(task="fleet", engine="local", out=Path(folder)))
        picture = screenshot(Path(folder, "report.html"))
    picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE}: {PICTURE.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
