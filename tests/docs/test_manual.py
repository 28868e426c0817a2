"""What is made from the source or from results, and what MkDocs does not check."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

from benchmarks import plots
from gramlet._cli import app
from tools import write_reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_reference_is_that_of_this_source():
    pages = write_reference.pages()
    assert {path: path.read_text() for path in pages} == pages, "make docs"


@pytest.mark.parametrize("plot", plots.PLOTS)
def test_each_plot_is_drawn_and_shown(plot, tmp_path):
    drawn = plots.draw(plot, tmp_path)
    assert "<path" in drawn.read_text() and f"images/{drawn.name}" in (ROOT / "docs/results.md").read_text()


def test_the_readme_links_to_files_that_exist():
    links = re.findall(r"\]\(([^)#]+)", PAGES[0].read_text())
    assert links and not [link for link in links if not (ROOT / link).exists()]


def test_every_command_in_the_manual_parses():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    lines = re.findall(r"^gramlet (.*)", blocks, re.MULTILINE)
    assert len(lines) > 40
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_the_version_is_one():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"version: {version}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text()
