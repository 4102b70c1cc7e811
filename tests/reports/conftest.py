import shutil

import pytest
from helpers import studies_in_process
from playwright.sync_api import sync_playwright

from flwr_iot.studies import runner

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


@pytest.fixture
def opened(browser):
    """Open the report in a folder, as a reader would."""
    pages = []

    def open_report(folder, width=1100, **options):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, **options))
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_report
    for page in pages:
        page.close()


@pytest.fixture(scope="session")
def study():
    """Run a study in this process, since its report is the same on any engine."""

    def run_here(plan, folder, data=None):
        with studies_in_process():
            return runner.run_study(plan, folder, data, None, False, None, None)

    return run_here
