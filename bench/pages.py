"""Puts measured figures into the docs, between `<!-- bench: NAME -->` and `<!-- /bench -->`."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
README, PERFORMANCE = ROOT / "README.md", ROOT / "docs/reference/performance.md"


def fill(page: Path, name: str, markdown: str) -> None:
    opening, closing = f"<!-- bench: {name} -->", "<!-- /bench -->"
    before, found, rest = page.read_text("utf-8").partition(opening)
    if not found or closing not in rest:
        raise ValueError(f"{page} has no place for these figures; add the lines {opening} and {closing}")
    page.write_text(f"{before}{opening}\n\n{markdown}\n\n{rest[rest.index(closing) :]}", "utf-8")
