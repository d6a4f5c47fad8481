"""Draw a run's figures from the CSV files in its directory."""

import io
import math
from collections.abc import Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.lines import Line2D

from support.run_directory import read_config
from support.tables import Rows, group_rows, read_rows

type Correlations = dict[str, list[float]]  # from run_all.compute_correlations

STYLE: Any = {"font.size": 11, "legend.frameon": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
COLOURS = {  # Okabe and Ito's palette, which is safe for colour-blind readers
    "no_edit": "#999999", "random": "#CC79A7", "supervised": "#000000", "vanilla": "#E69F00",
    "gated": "#0072B2", "topk": "#009E73", "jumprelu": "#56B4E9",
}  # fmt: skip
EXTRA_COLOURS = ("#882255", "#332288", "#999933", "#44AA99", "#661100", "#AA4499")  # for a user's
LIGHT_GREY = "#DBDBDB"
# By regime. The square fits inside the ring and the cross extends past it, so none hides another.
MARKER_STYLES: dict[str, dict[str, Any]] = {
    "any": {"marker": "*", "ms": 13, "mec": "white", "mew": 0.5},
    "agnostic": {"marker": "o", "ms": 12, "mfc": "none", "mew": 1.5},
    "aware": {"marker": "s", "ms": 5, "mew": 0, "zorder": 3},
    "blind": {"marker": "x", "ms": 10, "mew": 1.5},
}

# Plain words for the names that the code and the CSV files use
TITLES = {
    "nm_out": "name movers' outputs",
    "nm_qk": "name movers' queries and keys",
    "nm_q": "name movers' queries",
    "si_out": "S-inhibition heads' outputs",
    "si_v": "S-inhibition heads' values",
    "ind_dt_out": "induction and duplicate-token outputs",
}
METHODS = {"no_edit": "no edit", "random": "random features", "supervised": "supervised features"}
REGIMES = {
    "agnostic": "features picked by distance",
    "aware": "features picked by meaning",
    "blind": "by meaning, from labels alone",
}
ATTRIBUTES = {"io": "the name", "pos": "the names' order"}

# The paper's results, read off the plots in its author's notebook (to about 0.01).
PAPER_FIGURE1 = {  # accuracies, then magnitudes, for the cross-sections in the order of TITLES
    ("supervised", "any"): ([.96, .88, .85, .80, .89, .90], [.64, .39, .46, .37, .39, .45]),
    ("vanilla", "agnostic"): ([.54, .54, .24, .46, .61, .44], [.56, .66, .34, .41, .63, .52]),
    ("gated", "agnostic"): ([.97, .86, .90, .92, .94, .90], [.70, .74, .79, .71, .57, .62]),
    ("topk", "agnostic"): ([.95, .85, .89, .89, .87, .93], [.68, .50, .51, .47, .38, .67]),
    ("vanilla", "aware"): ([.06, .63, .20, .39, .47, .41], [.52, .50, .28, .30, .40, .43]),
    ("gated", "aware"): ([.72, .85, .89, .88, .91, .90], [.67, .76, .89, .57, .54, .92]),
    ("topk", "aware"): ([.18, .91, .87, .89, .86, .83], [.56, .47, .49, .46, .36, .58]),
}  # fmt: skip
PAPER_FIGURE2 = {"l0": (0.65, 0.97), "recovered": (0.1, 0.6)}  # where most sites lie
FIGURE2_TITLES = {"l0": "L0", "recovered": "|1 − logit difference recovered|"}
PAPER_FIGURE3 = {  # where each density peaks. Its topK values are not cosines, so are left out.
    "io": {"vanilla": 0.81, "gated": 0.70},
    "pos": {"vanilla": 0.48, "gated": 0.15},
}


class Figure(matplotlib.figure.Figure):
    def _repr_png_(self) -> bytes:
        """A notebook calls this to display the figure."""
        return render_png(self)


def assign_colours(methods: Iterable[str]) -> dict[str, str]:
    """Each method's usual colour, or the next extra one."""
    extra_colours = cycle(EXTRA_COLOURS)
    return {method: COLOURS.get(method) or next(extra_colours) for method in methods}


def format_method(method: str) -> str:
    if method in METHODS:
        return METHODS[method]
    return f"{method.replace('topk', 'topK')} SAE"


def format_section(section: str) -> str:
    return f"{TITLES[section]}\n({section})" if section in TITLES else section


def get_paper_scores(row: dict[str, Any]) -> list[float]:
    """The paper's accuracy and magnitude for a row of edits.csv, or [] if it has none."""
    if row["cross_section"] not in TITLES:
        return []
    index = list(TITLES).index(row["cross_section"])
    return [values[index] for values in PAPER_FIGURE1.get((row["method"], row["regime"]), ())]


def make_legend_handle(
    label: str, colour: str = "#555555", marker: str = "o", **style: Any
) -> Line2D:
    style.setdefault("ls", "")
    return Line2D([], [], label=label, color=colour, marker=marker, **style)


def draw_overview(edits: Rows) -> Figure:
    """Each method's mean accuracy, beside the paper's on the same cross-sections."""
    methods = group_rows(edits, "method", "regime")
    colours = assign_colours(group_rows(edits, "method"))
    figure = Figure((9, 1.3 + 0.42 * len(methods)), layout="constrained")
    ax = figure.subplots()
    labels = []
    by_accuracy = sorted(methods.items(), key=lambda item: compute_mean_accuracy(item[1]))
    for y, ((method, regime), rows) in enumerate(by_accuracy):
        labels.append(format_method(method) + (f", {REGIMES[regime]}" if regime in REGIMES else ""))
        ax.barh(y, compute_mean_accuracy(rows), 0.7, color=colours[method])
        ax.text(
            0.015,
            y,
            f"{compute_mean_accuracy(rows):.2f}",
            color="white",
            va="center",
            weight="bold",
        )
        if all(get_paper_scores(row) for row in rows):
            in_paper = np.mean([get_paper_scores(row)[0] for row in rows])
            ax.plot(in_paper, y, "D", color="black", mfc="white", ms=8)
    ax.set_yticks(range(len(labels)), labels)
    ax.set(xlim=(0, 1), xlabel="fraction of edits with the same next token as a perfect edit")
    handles = [
        make_legend_handle("ours", marker="s", ms=13),
        make_legend_handle("the paper's", "black", "D", mfc="white", ms=8),
    ]
    figure.legend(handles=handles, loc="outside upper right", ncols=2)
    return figure


def compute_mean_accuracy(edits: Rows) -> float:
    return float(np.mean([row["accuracy"] for row in edits]))


def draw_figure1(edits: Rows) -> Figure:
    """Accuracy against magnitude, in a panel for each cross-section."""
    sections, colours = (
        group_rows(edits, "cross_section"),
        assign_colours(group_rows(edits, "method")),
    )
    column_count = min(3, len(sections))
    row_count = math.ceil(len(sections) / column_count)
    figure = Figure((3.2 + 3.3 * column_count, 0.5 + 3.3 * row_count), layout="constrained")
    axes = figure.subplots(
        row_count, column_count, sharex=True, sharey=True, squeeze=False
    ).flatten()
    for ax, (section, rows) in zip(axes, sections.items()):
        for row in rows:
            colour, x, y = colours[row["method"]], row["accuracy"], row["magnitude"]
            if row["method"] == "no_edit":
                ax.axvline(x, color=colour, ls=":")
                continue
            ax.hlines(y, row["accuracy_low"], row["accuracy_high"], colour, lw=1)
            ax.plot(x, y, color=colour, **MARKER_STYLES.get(row["regime"], {"marker": "P"}))
        ax.set_title(
            f"{format_section(section)}: edit {ATTRIBUTES[rows[0]['attribute']]}", size=10.5
        )
        ax.set_xlim(-0.03, 1.04)
        ax.set_ymargin(0.08)
    for ax in axes[len(sections) :]:
        ax.remove()
    axes[0].set_ylim(bottom=min(0, axes[0].get_ylim()[0]))
    figure.supxlabel("accuracy, with its 95% interval (right is better)", size=11)
    figure.supylabel("magnitude (lower is better)", size=11)

    handles = [make_legend_handle(format_method("no_edit"), colours["no_edit"], "", ls=":")]
    for method, rows in group_rows(edits, "method").items():
        if rows[0]["regime"] != "any":
            handles.append(
                make_legend_handle(format_method(method), colours[method], "", ls="-", lw=6)
            )
        elif method != "no_edit":
            handles.append(make_legend_handle(format_method(method), colours[method], "*", ms=12))
    for regime in group_rows(edits, "regime"):
        if regime in REGIMES:
            label = f"{REGIMES[regime]}\n({regime})"
            handles.append(make_legend_handle(label, **MARKER_STYLES[regime]))
    figure.legend(handles=handles, loc="outside right center")
    return figure


def draw_figure2(correlations: Correlations) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    for ax, (name, values) in zip(figure.subplots(1, 2, sharey=True), correlations.items()):
        ax.axvspan(*PAPER_FIGURE2[name], color=LIGHT_GREY)
        ax.hist(values, np.linspace(-1, 1, 21), color=COLOURS["gated"], rwidth=0.9)
        ax.set(title=f"edit distance against {FIGURE2_TITLES[name]}", xlim=(-1, 1), ylabel="sites")
        ax.locator_params(nbins=5)
        ax.set_xlabel(
            f"Spearman correlation (median {format_median(values)} of {len(values)} sites)"
        )
        ax.title.set_fontsize(11)
    handles = [
        make_legend_handle("our gated SAEs", COLOURS["gated"], "s", ms=13),
        make_legend_handle("most of the paper's", LIGHT_GREY, "s", ms=13),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return figure


def select_chosen_saes(saes: Rows, attribute: str) -> dict[str, Rows]:
    """For each variant, one SAE for each site where the attribute is edited."""
    chosen = [row for row in saes if row["chosen_agnostic"] and row["attribute"] == attribute]
    return group_rows(chosen, "variant")


def draw_figure3(saes: Rows) -> Figure:
    """A dot for each site's chosen SAE."""
    colours = assign_colours(group_rows(saes, "variant"))
    attributes = list(group_rows(saes, "attribute"))
    figure = Figure((10, 2 + 0.5 * len(colours)), layout="constrained")
    [axes] = figure.subplots(1, len(attributes), sharey=True, squeeze=False)
    for ax, attribute in zip(axes, attributes):
        for y, (variant, rows) in enumerate(select_chosen_saes(saes, attribute).items()):
            spread = np.linspace(-0.22, 0.22, len(rows))  # so that dots don't hide each other
            cosines = [row["cosine"] for row in rows]
            ax.plot(cosines, y + spread, "o", color=colours[variant], ms=4.5, label=variant)
            if peak := PAPER_FIGURE3[attribute].get(variant):
                ax.plot(peak, y, "D", color="black", mfc="white", ms=8)
        if chance := [row["chance"] for row in rows if "chance" in row]:  # format 1 has none
            ax.axvspan(min(chance) - 0.004, max(chance) + 0.004, color=LIGHT_GREY, zorder=0)
        ax.set(title=f"sites where we edit {ATTRIBUTES[attribute]}", xlim=(0, 1))
        ax.set_xlabel("cosine with the nearest supervised vector,\naveraged over an SAE's features")
    axes[0].set_yticks(range(len(colours)), [format_method(variant) for variant in colours])
    axes[0].set_ylim(len(colours) - 0.5, -0.5)
    handles = [
        make_legend_handle("one site"),
        make_legend_handle("the paper's peak", "black", "D", mfc="white", ms=8),
    ]
    handles.append(make_legend_handle("random directions", LIGHT_GREY, "s", ms=13))
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def format_median(values: Sequence[float]) -> str:
    return f"{np.median(values):.2f}" if len(values) else "undefined"


def render_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return buffer.getvalue()


def get_smoke_warning(directory: Path) -> str:
    is_smoke = read_config(directory)["settings"]["preset"] == "smoke"
    return "Smoke test: NOT A RESULT" if is_smoke else ""


@matplotlib.rc_context(STYLE)
def draw_figures(directory: Path, correlations: Correlations | None) -> dict[str, Figure]:
    """The figures of the run in `directory`, by name. Figure 2 needs `correlations`."""
    edits = read_rows(directory / "edits.csv")
    figures = {"overview": draw_overview(edits), "figure1": draw_figure1(edits)}
    if correlations:
        figures["figure2"] = draw_figure2(correlations)
    figures["figure3"] = draw_figure3(read_rows(directory / "saes.csv"))
    warning = get_smoke_warning(directory)
    for figure in figures.values():
        figure.text(0.5, 0.5, warning, size=32, alpha=0.3, ha="center", va="center", rotation=15)
    return figures
