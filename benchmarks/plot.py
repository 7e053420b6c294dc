"""Draw the first table of docs/performance.md: `python -m benchmarks.plot`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = re.search(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
    rows = [
        (f"{work} · {peer}".replace("`", ""), ratio, target) for work, _, peer, _, ratio, target in cells if target
    ][::-1]
    ratios, targets = ([float(row[column].partition("×")[0].replace(",", "")) for row in rows] for column in (1, 2))
    figure = Figure(figsize=(11, 0.28 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#c2571a" if "missed" in target else "#2f5bd0" for _, _, target in rows]
    axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    for place, (_, ratio, target) in enumerate(rows):
        end = max(ratios[place], targets[place], 1) * 1.15
        axes.text(end, place, f"{ratio}{' missed' * ('missed' in target)}", verticalalignment="center", fontsize=8)
    axes.scatter(targets, range(len(rows)), marker="|", color="black", s=130, zorder=3, label="target")
    axes.set_yticks(range(len(rows)), [row[0] for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="times better than the peer", xlim=(min(ratios) / 1.5, max(ratios) * 8))
    axes.margins(y=0.02)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(DOCS / "images/performance.png", dpi=110)


if __name__ == "__main__":
    main()
