"""Draws docs/speed.svg from the table in docs/performance.md, so that the figures stand in one place.

python benchmarks/chart.py
"""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ("#4477aa", "#ee6677", "#228833")
LEFT, UNIT, BAR, TOP = 330, 32, 15, 62  # in pixels; a unit is llama-server's speed


def table() -> dict[str, dict[str, float]]:
    """Work -> model -> times."""
    text = (DOCS / "performance.md").read_text()
    times: dict[str, dict[str, float]] = {}
    model = ""
    for line in text[text.index("| SmolLM2 | Work |") :].partition("\n\n")[0].splitlines()[2:]:
        name, work, _, _, ratio, *_ = (cell.strip() for cell in line.split("|")[1:])
        model = name or model
        times.setdefault(work, {})[model] = float(ratio)
    return times


def label(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def main() -> None:
    times, y = table(), TOP
    colours = dict(zip(next(iter(times.values())), COLOURS, strict=True))
    parts = [label(16, 24, "Octavo's speed on Zen 5, in times llama-server's (the dashed line)")]
    for number, (model, colour) in enumerate(colours.items()):
        parts += [box(LEFT + 130 * number, 36, BAR - 2, colour), label(LEFT + 130 * number + 18, 47, model)]
    for work, ratios in times.items():
        parts.append(label(LEFT - 10, y + BAR * len(ratios) / 2 + 3, work, "end"))
        for model, ratio in ratios.items():
            parts += [
                box(LEFT, y, ratio * UNIT, colours[model]),
                label(LEFT + ratio * UNIT + 5, y + 11, f"{ratio:.2f}"),
            ]
            y += BAR
        y += BAR
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 5}V{y - 10}" stroke="black" stroke-dasharray="3"/>')
    width = LEFT + UNIT * max(max(ratios.values()) for ratios in times.values()) + 50
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {y}" {font}>'
    background = '<rect width="100%" height="100%" fill="white"/>'
    (DOCS / "speed.svg").write_text("\n".join([head, background, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
