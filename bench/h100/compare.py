"""How each figure changed from one build to another, which took turns on one card."""

import statistics
from dataclasses import dataclass

from bench.h100.figures import Figure, shown

ALLOWED_PERCENT = 2


@dataclass
class Change:
    name: str
    unit: str
    before: list[float]
    after: list[float]
    gain_percent: float  # negative if it got worse; of a figure that is itself a percentage, in points

    @property
    def slipped(self) -> bool:
        return not self.gain_percent >= -ALLOWED_PERCENT


def changes_of(before: list[Figure], after: list[Figure]) -> list[Change]:
    """Each list has the figures of all of a build's turns."""
    changes = []
    for name, figure in {figure.name: figure for figure in after}.items():
        olds, news = ([f.value for f in figures if f.name == name] for figures in (before, after))
        if not olds:
            continue
        old, new = statistics.median(olds), statistics.median(news)
        rise = new - old if figure.unit == "%" else 100 * (new / old - 1)
        changes.append(Change(name, figure.unit, olds, news, rise if figure.more_is_better else -rise))
    return changes


def print_changes(changes: list[Change]) -> None:
    print(f"{'':44} {'before':>20} {'after':>20} {'':8} {'gain':>7}")
    for c in changes:
        before, after = (" ".join(map(shown, values)) for values in (c.before, c.after))
        print(f"{c.name:44} {before:>20} {after:>20} {c.unit:8} {c.gain_percent:+6.1f}%{' SLIPPED' * c.slipped}")
