"""Draws the table's JSON as one SVG: each figure and its peer as a multiple of the target, so that longer is better.

python -m bench.h100.plot table.json > docs/performance.svg
"""

import argparse
import json
from html import escape
from pathlib import Path

from bench.h100.figures import Figure, shown

WIDTH, TOP, LINE, LEFT, UNIT = 1000, 62, 26, 275, 170
LONGEST = 2.0  # in targets; a bar beyond it ends in a point
MET, MISSED, PEER, INK, FAINT = "#2f7ed8", "#e8590c", "#adb5bd", "#1c2128", "#59636e"


def text(x: float, y: float, content: str, anchor: str = "start", color: str = INK) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{color}">{escape(content)}</text>'


def merit(figure: Figure, value: float) -> float:
    assert figure.target
    if figure.more_is_better:
        return value / figure.target
    return figure.target / value if value > 0 else float("inf")


def bar(y: float, height: float, targets: float, color: str) -> str:
    tip = f"l6,{height / 2:g} l-6,{height / 2:g}" if targets > LONGEST else f"v{height:g}"
    return f'<path d="M{LEFT},{y:g} h{min(targets, LONGEST) * UNIT:.1f} {tip} H{LEFT} z" fill="{color}"/>'


def draw_figure(figure: Figure, y: int) -> list[str]:
    right = LEFT + LONGEST * UNIT + 14
    parts = [
        text(LEFT - 8, y + 13, figure.name, "end"),
        bar(y + 1, 11, merit(figure, figure.value), MET if figure.met else MISSED),
        text(right, y + 13, f"{shown(figure.value)} {figure.unit}"),
        text(right + 140, y + 13, shown(figure.target), "end", FAINT),
    ]
    if figure.peer:
        parts.append(bar(y + 13, 6, merit(figure, figure.peer), PEER))
        parts.append(text(right + 156, y + 13, f"{shown(figure.peer)} {figure.peer_name}", color=FAINT))
    if figure.limit and merit(figure, figure.limit) <= LONGEST:
        x = LEFT + merit(figure, figure.limit) * UNIT
        parts.append(f'<path d="M{x:.1f},{y + 2} l4,5 l-4,5 l-4,-5 z" fill="{INK}"/>')
    return parts


def draw_legend() -> list[str]:
    parts = []
    for x, color, name in (
        (20, MET, "paged, target met"),
        (165, MISSED, "paged, target missed"),
        (330, PEER, "best peer"),
    ):
        parts += [f'<rect x="{x}" y="12" width="18" height="10" fill="{color}"/>', text(x + 24, 21, name)]
    right = LEFT + LONGEST * UNIT + 14
    return [
        *parts,
        f'<path d="M440,12 l4,5 l-4,5 l-4,-5 z" fill="{INK}"/>',
        text(452, 21, "the hardware's limit. Longer is better: a time or a cost is drawn as its inverse."),
        *(text(LEFT + n * UNIT, TOP - 10, name, "middle", FAINT) for n, name in ((1, "target"), (2, "2x"))),
        text(right, TOP - 10, "paged", color=FAINT),
        text(right + 140, TOP - 10, "target", "end", FAINT),
        text(right + 156, TOP - 10, "peer", color=FAINT),
    ]


def draw(figures: list[Figure]) -> str:
    figures = [figure for figure in figures if figure.target]
    height = TOP + LINE * len(figures) + 8
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"',
            '  font-family="sans-serif" font-size="12">',
            "<title>Each figure against its target and its best peer</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *draw_legend(),
            *(part for i, figure in enumerate(figures) for part in draw_figure(figure, TOP + i * LINE)),
            f'<path d="M{LEFT + UNIT},{TOP - 4} V{height - 8}" stroke="{INK}" stroke-dasharray="3 3"/>',
            "</svg>",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    lines = json.loads(parser.parse_args().table.read_text())["figures"]
    print(draw([Figure(**{key: value for key, value in line.items() if key != "met"}) for line in lines]))


if __name__ == "__main__":
    main()
