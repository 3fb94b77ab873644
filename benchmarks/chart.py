"""Draws docs/speed.svg from the table in docs/performance.md, so that the figures stand in one place.

python benchmarks/chart.py
"""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = ("#4477aa", "#ee6677", "#228833")
# In pixels.
LEFT = 330  # where the bars start
TOP = 62
UNIT_WIDTH = 56  # of a bar at llama-server's speed
ROW_HEIGHT = 15
LEGEND_SPACING = 130


def read_speedups() -> dict[str, dict[str, float]]:
    """Reads the table's speed-ups over llama-server, by workload and then by model."""
    text = (DOCS / "performance.md").read_text(encoding="utf-8")
    table = text[text.index("| SmolLM2 | Work | Octavo") :].partition("\n\n")[0]
    speedups: dict[str, dict[str, float]] = {}
    model = ""
    for line in table.splitlines()[2:]:
        name, work, _, _, speedup, *_ = (cell.strip() for cell in line.split("|")[1:])
        model = name or model  # only a model's first row names it
        speedups.setdefault(work, {})[model] = float(speedup.removesuffix("×"))
    return speedups


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{ROW_HEIGHT - 2}" fill="{colour}"/>'


def main() -> None:
    speedups = read_speedups()
    colours = dict(zip(next(iter(speedups.values())), COLOURS, strict=True))
    parts = [label(16, 24, "Octavo's speed on Ice Lake, as a multiple of llama-server's (the dashed line)")]
    for number, (model, colour) in enumerate(colours.items()):
        x = LEFT + LEGEND_SPACING * number
        parts.append(bar(x, 36, ROW_HEIGHT - 2, colour))
        parts.append(label(x + 18, 47, model))
    y = TOP
    for work, by_model in speedups.items():
        parts.append(label(LEFT - 10, y + ROW_HEIGHT * len(by_model) / 2 + 3, work, "end"))
        for model, speedup in by_model.items():
            parts.append(bar(LEFT, y, speedup * UNIT_WIDTH, colours[model]))
            parts.append(label(LEFT + speedup * UNIT_WIDTH + 5, y + 11, f"{speedup:.2f}×"))
            y += ROW_HEIGHT
        y += ROW_HEIGHT
    parts.append(f'<path d="M{LEFT + UNIT_WIDTH} {TOP - 5}V{y - 10}" stroke="black" stroke-dasharray="3"/>')
    width = LEFT + UNIT_WIDTH * max(max(by_model.values()) for by_model in speedups.values()) + 60
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {y}" {font}>'
    background = '<rect width="100%" height="100%" fill="white"/>'
    (DOCS / "speed.svg").write_text("\n".join([head, background, *parts, "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
