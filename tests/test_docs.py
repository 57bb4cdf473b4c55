"""In the docs, a ```python block is a whole program for the default repository, and ```py a fragment."""

import re
import subprocess
import sys

import pytest

from tests.support.triton import CHECKOUT, RunningServer

PAGES = [CHECKOUT / name for name in ("README.md", "CONTRIBUTING.md", "examples/README.md")]
PAGES += sorted(CHECKOUT.glob("docs/*.md"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PROGRAMS = {
    f"{page.relative_to(CHECKOUT)}-{number}": code
    for page in PAGES
    for number, (kind, code) in enumerate(BLOCK.findall(page.read_text()))
    if kind == "python"
}


@pytest.fixture(scope="module")
def server():
    with RunningServer(CHECKOUT / "model_repository") as running:
        yield running


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_runs(server, name, tmp_path):
    program = PROGRAMS[name].replace("localhost:8000", server.http).replace("localhost:8001", server.grpc)
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for shown in re.findall(r"^print\(.*\)  # (.*?)(?: \.\.\.)?$", program, re.MULTILINE):
        assert shown in done.stdout


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in CHECKOUT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
