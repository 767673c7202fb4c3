"""The manual's links, and the files that it names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "attention_service|benchmarks|expert_service|gateway|kernels|moesplit|tests"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


@every_page
def test_the_files_and_modules_that_are_named_exist(page):
    text = page.read_text()
    files = re.findall(rf"`((?:{FOLDERS})/[\w/.]*)`", text)
    modules = re.findall(r"-m ((?:benchmarks|tests)\.[\w.]+)", text)
    for path in (module.replace(".", "/") for module in modules):
        files.append(f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py")

    assert [name for name in files if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()

    assert [page for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
