"""The docs' snippets run, and their links lead somewhere."""

import re
import shutil
import sys

import pytest

from tests.support import ROOT, STRICT, kiln, run
from tests.support.pages import blocks

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_python_snippets(page):
    (snippet,) = blocks(page, "python")
    run(sys.executable, "-c", snippet, cwd=ROOT)


def test_c_snippets(tmp_path):
    shutil.copytree(ROOT / "examples/digits", tmp_path / "examples/digits")
    run("sh", "-c", *blocks("docs/bundle.md", "sh"), cwd=tmp_path)
    for snippet in blocks("docs/bundle.md", "c") + blocks("docs/reference.md", "c"):
        includes = [f"-I{tmp_path}/digits", f"-I{ROOT}/firmware/rpc"]
        run("gcc", *STRICT, *includes, "-fsyntax-only", "-xc", "-", input=snippet.encode())


def test_the_readme_shows_what_the_demo_prints():
    arguments = (ROOT / "scripts/demo").read_text().splitlines()[-1].split()[1:]
    values, _, timing = kiln(*arguments, cwd=ROOT).stdout.partition("One inference")
    assert values in PAGES[0].read_text()
    assert timing.endswith("instructions, counted in emulation\n")


def test_the_operator_table_is_what_the_code_gives():
    generated = run(sys.executable, ROOT / "scripts/operator_table.py").decode()
    assert generated == (ROOT / "docs/operator-table.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
