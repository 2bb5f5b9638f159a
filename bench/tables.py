"""Markdown tables, and figures judged against their targets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> str:
    lines = [header, ["---"] * len(header), *rows]
    body = "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)
    return "\n\n".join(filter(None, [f"### {title}", body, note]))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def spread(samples: Sequence[float]) -> str:
    """The median, then the lowest and the highest."""
    if len(samples) == 1:
        return f"{number(samples[0])} (one sample)"
    return f"{number(median(samples))} ({number(min(samples))} to {number(max(samples))})"


def megabytes(size: float) -> str:
    return f"{number(size / 1e6)} MB"


@dataclass(frozen=True)
class Target:
    measure: str
    figure: float | None  # None where it could not be measured.
    limit: float
    unit: str = ""
    relation: str = "at most"

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        met = {
            "at most": self.figure <= self.limit,
            "under": self.figure < self.limit,
            "at least": self.figure >= self.limit,
        }[self.relation]
        return "met" if met else "**missed**"

    def row(self) -> list[str]:
        figure = ""
        if self.figure is not None:
            # A near miss must not print as the limit itself.
            rounds_to_limit = number(self.figure) == number(self.limit)
            figure = (f"{self.figure:.6g}" if rounds_to_limit else number(self.figure)) + self.unit
        return [self.measure, figure, f"{self.relation} {number(self.limit)}{self.unit}", self.verdict]


def targets_table(title: str, targets: Iterable[Target], note: str = "") -> str:
    return table(title, ["Measure", "Figure", "Target", "Result"], (target.row() for target in targets), note)


def ratio(samples: Sequence[float] | None, yardstick: Sequence[float] | None) -> float | None:
    """Of the medians."""
    return median(samples) / median(yardstick) if samples and yardstick else None
