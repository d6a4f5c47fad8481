"""Draw the residual stream and one attention head, as residual_stream.png beside this file."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

type Point = tuple[float, float]

LINE_COLOR = "#555555"
STREAM_COLOR = "#0072B2"
SITE_COLOR = "#882255"
STREAM_Y = 6.0


def draw_box(ax: Axes, center: Point, text: str) -> None:
    style = {"boxstyle": "round,pad=0.45", "fc": "#EEEEEE", "ec": LINE_COLOR}
    ax.text(*center, text, ha="center", va="center", size=11, bbox=style)


def draw_arrow(ax: Axes, path: list[Point], color: str = LINE_COLOR, width: float = 1.3) -> None:
    ax.plot(*zip(*path[:-1]), color=color, lw=width)
    style = {"arrowstyle": "-|>", "color": color, "lw": width, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", path[-1], path[-2], arrowprops=style)


def draw_vector(ax: Axes, left: float, y: float, name: str, description: str) -> None:
    """The vectors of 12 heads, concatenated, with that of head 6 highlighted."""
    for head in range(12):
        color = SITE_COLOR if head == 6 else "white"
        ax.add_patch(Rectangle((left + 0.15 * head, y - 0.15), 0.15, 0.3, fc=color, ec=LINE_COLOR))
    ax.text(left, y + 0.25, name, color=SITE_COLOR, weight="bold", size=14)
    ax.text(left + 0.25, y + 0.25, description, size=10)


def draw_stream(ax: Axes) -> None:
    draw_arrow(ax, [(0.6, STREAM_Y), (11.4, STREAM_Y)], STREAM_COLOR, width=4)
    title = "the residual stream: 768 numbers at each token"
    ax.text(5, STREAM_Y + 0.2, title, color=STREAM_COLOR, ha="center", weight="bold", size=12)
    ax.text(0.5, STREAM_Y, "from the\nembedding\nand earlier\nlayers", ha="right", va="center")
    ax.text(11.5, STREAM_Y, "to later\nlayers and\nthe logits", va="center")
    for x in (8.9, 10.7):
        circle = {"boxstyle": "circle,pad=0.15", "fc": "white", "ec": STREAM_COLOR, "lw": 2}
        ax.text(x, STREAM_Y, "+", ha="center", va="center", size=14, bbox=circle)
    draw_arrow(ax, [(9.7, STREAM_Y), (9.7, 5.2)])
    ax.text(9.8, 5.35, "layer\nnorm", size=10, color=LINE_COLOR)
    draw_box(ax, (9.7, 4.95), "mlp")
    draw_arrow(ax, [(9.9, 4.95), (10.7, 4.95), (10.7, STREAM_Y - 0.2)])


def draw_attention(ax: Axes) -> None:
    draw_arrow(ax, [(1.1, STREAM_Y), (1.1, 3.95)])
    ax.text(1.2, 5.35, "layer\nnorm", size=10, color=LINE_COLOR)
    draw_box(ax, (1.1, 3.7), "attn.c_attn")
    vectors = [
        (4.6, "q", "query: what to look for"),
        (3.7, "k", "key: what is here"),
        (2.8, "v", "value: what to pass on"),
    ]
    for y, name, description in vectors:
        draw_arrow(ax, [(1.6, 3.7), (2.1, 3.7), (2.1, y), (2.5, y)])
        draw_vector(ax, 2.5, y, name, description)
        draw_arrow(ax, [(4.3, y), (4.9, y)])
    ax.add_patch(Rectangle((4.9, 2.5), 2.4, 2.4, fc="#EEEEEE", ec=LINE_COLOR))
    steps = (
        "Each head compares\nthis token's q with the k\nof every token so far,\n"
        "and averages those\ntokens' v, weighted by\nhow well they match."
    )
    ax.text(6.1, 3.7, steps, ha="center", va="center", size=11, linespacing=1.4)
    draw_arrow(ax, [(7.3, 2.8), (7.7, 2.8)])
    draw_vector(ax, 7.7, 2.8, "z", "output")
    draw_arrow(ax, [(8.9, 2.95), (8.9, 3.75)])
    draw_box(ax, (8.9, 4.0), "attn.c_proj")
    draw_arrow(ax, [(8.9, 4.2), (8.9, STREAM_Y - 0.2)])
    legend = "One layer. Each row of cells is 12 heads of 64 numbers; head 6 is filled."
    ax.text(6, 2.0, legend, ha="center", size=11, color=SITE_COLOR)


if __name__ == "__main__":
    figure = Figure((11, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-0.6, 12.5), ylim=(1.8, 6.6))
    axes.axis("off")
    draw_stream(axes)
    draw_attention(axes)
    output_path = Path(__file__).with_suffix(".png")
    figure.savefig(output_path, dpi=130)
    print(f"Wrote {output_path}")
