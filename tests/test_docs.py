"""The manual's links lead somewhere, and its signatures are those of the code."""

import inspect
import re
from pathlib import Path

import pytest

import casckpt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), flags=re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)


def test_links_between_pages():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


def test_pages_that_the_code_names():
    sources = [source for folder in ("casckpt", "bench", "docs") for source in (ROOT / folder).rglob("*.py")]
    links = set(re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", " ".join(source.read_text("utf-8") for source in sources)))
    assert links
    assert [link for link in links if not leads_somewhere(PAGES[0], link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in prose(PAGES[0])] == []


@pytest.mark.parametrize("name", ["Run", "Keep", "Remote", "Publish", "Store"])
def test_the_reference_gives_each_signature(name):
    def written(name, function):
        # The reference says once that Store's methods take run=.
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "run")]
        return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])).replace("'", '"')

    reference = " ".join((ROOT / "docs" / "reference" / "api.md").read_text("utf-8").replace("'", '"').split())
    cls = getattr(casckpt, name)
    methods = inspect.getmembers(cls, inspect.isfunction) if name in ("Run", "Store") else []
    calls = [written(name, cls), *(written(*method) for method in methods if not method[0].startswith("_"))]
    assert [call for call in calls if call not in reference] == []
