"""The manual's links lead somewhere, its signatures are those of the code, and its task pages are short."""

import inspect
import re
from pathlib import Path

import pytest

import casckpt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TASK_PAGES = [page for page in ROOT.glob("docs/*.md") if page.name != "glossary.md"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), flags=re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)


def test_links_between_pages():
    links = [(page, link) for page in PAGES for link in links_in(page)]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []


def test_pages_that_the_code_names():
    sources = [source for folder in ("casckpt", "bench", "docs") for source in (ROOT / folder).rglob("*.py")]
    links = set(re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", " ".join(source.read_text("utf-8") for source in sources)))
    assert links
    assert [link for link in links if not leads_somewhere(PAGES[0], link)] == []


def test_each_page_is_in_a_table_of_contents():
    listed = {page.parent / link for page in PAGES if page.name == "README.md" for link in links_in(page)}
    assert [page for page in PAGES[1:] if page not in listed] == []


def test_the_task_pages_stay_short():
    assert sum(len(page.read_text("utf-8").split()) for page in TASK_PAGES) < 8000


EXCERPTS = {
    "first-run.md": ["plain_loop.py"],
    "kaggle.md": ["kaggle.py"],
    "schedulers.md": ["slurm.sbatch"],
    "several-gpus.md": ["fsdp.py"],
    "trainer-and-lightning.md": ["trainer.py", "lightning_loop.py"],
}
# Tests take the code of these from the page itself.
RUN_AS_WRITTEN = {"freeing-space.md", "serving.md", "sweeps.md", "troubleshooting.md", "unedited-trainer.md"}


def test_each_task_page_has_a_tested_example():
    assert {page.name for page in TASK_PAGES} == EXCERPTS.keys() | RUN_AS_WRITTEN


@pytest.mark.parametrize("page", EXCERPTS)
def test_a_page_starts_with_lines_of_a_tested_script(page):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    for position, name in enumerate(EXCERPTS[page]):
        shown = [line for line in blocks[position].splitlines() if line.strip() not in ("", "...")]
        script = iter((ROOT / "docs" / "examples" / name).read_text("utf-8").splitlines())
        # `in` consumes the iterator, so the lines have to come in the script's order.
        assert shown and [line for line in shown if line not in script] == []


@pytest.mark.parametrize("name", casckpt.__all__)
def test_public_names_have_docstrings(name):
    cls = getattr(casckpt, name)
    methods = inspect.getmembers(cls, inspect.isfunction) if name in ("Run", "Store") else []
    public = [cls, *(method for name, method in methods if not name.startswith("_"))]
    assert [member for member in public if not member.__doc__] == []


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
