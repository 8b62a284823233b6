"""The study's report and the audit's page in Firefox. The other browser tests use Chromium."""

import re
import shutil
import subprocess
import unicodedata
from collections import Counter

import pytest
from bs4 import BeautifulSoup
from firefox import started_firefox

pytest_plugins = ["small_audit"]
pytestmark = pytest.mark.release
NUMBER = r"\d+\.\d+(?:e-\d+|%)?|\d+e-\d+"


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with started_firefox(tmp_path_factory.mktemp("firefox")) as browser:
        yield browser


@pytest.fixture(params=["study", "audit"])
def page(request):
    if request.param == "study":
        return request.getfixturevalue("quick_run") / "report.html"
    return request.getfixturevalue("audited").folder / "report.html"


@pytest.mark.parametrize("width", [1280, 360], ids=["desktop", "phone"])
def test_the_page_fits_the_screen_and_shows_its_images(firefox, page, width):
    firefox.open(page, width)
    firefox.evaluate("document.querySelectorAll('details').forEach(part => { part.open = true })")
    assert firefox.evaluate("innerWidth") == width
    assert (
        firefox.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    )
    widths = firefox.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 3 and all(widths)


def test_the_page_prints_every_heading_and_every_number_of_its_tables(firefox, page, tmp_path):
    if shutil.which("pdftotext") is None:
        pytest.skip("pdftotext, of poppler-utils, was not found on PATH.")
    firefox.open(page, 1280)
    pdf = firefox.print(tmp_path / "page.pdf")
    printed = subprocess.run(
        ["pdftotext", "-layout", pdf, "-"], capture_output=True, text=True, check=True
    ).stdout
    source = BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")

    unspaced = "".join(unicodedata.normalize("NFKC", printed).split())  # splits ligatures such as "fi"
    headings = ["".join(heading.text.split()) for heading in source.select("h1, h2, h3, summary")]
    assert [heading for heading in headings if heading not in unspaced] == []
    # A number is missing if its table stays folded or is cut off, or if it breaks across lines.
    numbers = Counter(re.findall(NUMBER, " ".join(cell.text for cell in source.select("td"))))
    assert numbers.total() > 50 and numbers - Counter(re.findall(NUMBER, printed)) == Counter()
