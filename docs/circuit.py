"""Draw the IOI circuit and its six cross-sections, as circuit.png beside this file."""

from pathlib import Path

import _project  # noqa: F401

import ioi_data as ioi
from support import figures

figure = figures.Figure((10, 5.6), layout="constrained")
ax = figure.subplots()
ax.set(xlim=(0, 10), ylim=(-0.6, 5.5))
ax.axis("off")


def draw_box(x: float, y: float, title: str, heads: list[str]) -> None:
    lines = [" ".join(heads[i : i + 5]) for i in range(0, len(heads), 5)]
    style = {"boxstyle": "round,pad=0.5", "fc": "#EEEEEE", "ec": "#555555"}
    ax.text(x, y, "\n".join([title, *lines]), ha="center", va="center", size=11, bbox=style)


def draw_caption(label: str, at: tuple[float, float]) -> None:
    section, _, meaning = label.partition(":")
    ax.text(*at, section, color="#882255", weight="bold", size=11, family="monospace")
    ax.text(at[0], at[1] - 0.24, meaning.strip(), size=10)


def draw_arrow(
    path: list[tuple[float, float]], label: str = "", at: tuple[float, float] = (0, 0)
) -> None:
    ax.plot(*zip(*path[:-1]), color="#555555", lw=1.3)
    ax.annotate(
        "",
        path[-1],
        path[-2],
        arrowprops={"arrowstyle": "-|>", "color": "#555555", "lw": 1.3, "shrinkA": 0},
    )
    if label:
        draw_caption(label, at)


words = {"Then,": 0.4, "Mary\nIO": 1.2, "and": 1.8, "John\nS1": 2.4, "went to the store.": 3.6}
for word, x in (words | {"John\nS2": 4.9, "gave a drink": 6.4, "to\nEND": 7.9}).items():
    ax.text(x, 0, word, ha="center", va="top", size=12, weight="bold" if "\n" in word else None)
draw_box(4.9, 1.0, "duplicate-token and induction heads", ioi.DUPLICATE_TOKEN + ioi.INDUCTION)
draw_box(7.9, 2.2, "S-inhibition heads", ioi.S_INHIBITION)
draw_box(7.9, 4.0, "name movers, with backups", ioi.NAME_MOVERS)
draw_arrow([(4.9, 0.08), (4.9, 0.58)])
draw_arrow([(7.9, 0.08), (7.9, 1.88)])
draw_arrow([(4.9, 1.42), (4.9, 2.2), (7.05, 2.2)], "ind_dt_out: their outputs at S2", (3.3, 1.95))
draw_caption("si_v: values at S2", (5.75, 2.53))
draw_arrow([(7.9, 2.5), (7.9, 3.05)], "si_out: outputs at END", (8.05, 2.85))
draw_arrow([(7.9, 3.05), (7.9, 3.58)], "nm_q: queries at END", (8.05, 3.37))
draw_arrow(
    [(1.2, 0.08), (1.2, 4.15), (6.7, 4.15)],
    "nm_qk: keys at IO and S1, with the queries",
    (2.6, 4.5),
)
draw_arrow([(2.4, 0.08), (2.4, 3.85), (6.7, 3.85)])
draw_arrow([(7.9, 4.42), (7.9, 5.1)], "nm_out: outputs at END", (8.05, 4.85))
ax.text(7.9, 5.15, "Mary", ha="center", size=12, weight="bold")
out = Path(__file__).with_suffix(".png")
out.write_bytes(figures.render_png(figure))
print(f"Wrote {out}")
