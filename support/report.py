"""A run's report.md and its summary for the terminal, from the CSV files in its directory."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support import figures
from support.figures import FIGURE2_TITLES, PAPER_FIGURE2, PAPER_FIGURE3, Correlations
from support.run_directory import read_config, write_outputs
from support.tables import EXAMPLE_COUNT, Rows, group_rows, read_rows


def write_report(directory: Path, correlations: Correlations | None) -> None:
    """Write the figures and report.md, and print the summary."""
    drawn = figures.draw_figures(directory, correlations)
    contents = {f"{name}.png": figures.render_png(figure) for name, figure in drawn.items()}
    contents["report.md"] = format_report(directory, correlations).encode()
    write_outputs(directory, contents)
    lines = [format_summary(read_rows(directory / "edits.csv")), *list_skipped_parts(directory)]
    lines.append(figures.get_smoke_warning(directory))
    print("\n".join(line for line in lines if line))
    print(f"The figures and report.md are in {directory}")


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Markdown that also lines up in a terminal."""
    cells = [[format_cell(value) for value in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return str(value).replace("|", r"\|")  # an unescaped pipe would end the cell


def format_code_span(text: str) -> str:
    """Quoted `text` as a Markdown code span, whose delimiter is longer than any backtick run."""
    delimiter = "`" + max(re.findall("`+", text), default="")
    return delimiter + text + delimiter


def format_summary(edits: Rows, with_paper: bool = False) -> str:
    """Accuracy / magnitude for each method and cross-section."""
    lines = []
    for name, rows in group_rows(edits, "method", "regime").items():
        versions = {name[0]: [[row["accuracy"], row["magnitude"]] for row in rows]}
        if with_paper and all(figures.get_paper_scores(row) for row in rows):
            versions["*in the paper*"] = [figures.get_paper_scores(row) for row in rows]
        for label, pairs in versions.items():
            cells = [f"{a:.2f}/{m:.2f}" for a, m in [*pairs, np.mean(pairs, 0)]]
            lines.append([label, name[1], *cells])
    return format_table(
        ["accuracy/magnitude", "regime", *group_rows(edits, "cross_section"), "mean"], lines
    )


def list_skipped_parts(directory: Path) -> list[str]:
    variants = read_config(directory)["settings"]["variants"]
    required_variants = {"Figure 2": "gated", "The random control": "topk"}
    return [
        f"{part} is skipped: it needs {variant}."
        for part, variant in required_variants.items()
        if variant not in variants
    ]


def format_report(directory: Path, correlations: Correlations | None) -> str:
    config, edits = read_config(directory), read_rows(directory / "edits.csv")
    title = f"Results of the {config['settings']['preset']} preset"
    paragraphs = [
        f"# {figures.get_smoke_warning(directory) or title}",
        "The settings, versions, hardware and timings are in [config.json](config.json).",
        *format_task_section(config["task"]),
        f"## Edits ({edits[0]['n']:.0f} test prompts)",
        "![Each method's mean accuracy](overview.png)",
        CAPTIONS["figure1"],
        "![Figure 1](figure1.png)",
        format_summary(edits, with_paper=True),
        *list_skipped_parts(directory),
    ]
    if correlations:
        paragraphs += format_figure2_section(correlations)
    paragraphs += format_figure3_section(read_rows(directory / "saes.csv"))
    if (directory / "examples.csv").exists():  # formats 1 and 2 have none
        paragraphs += format_examples_section(read_rows(directory / "examples.csv"), edits)
    return "\n\n".join(paragraphs) + "\n"


def format_task_section(task: dict[str, float]) -> list[str]:
    measured = ["ours", task["accuracy"], task["logit_difference"], task["positive"]]
    published = ["the paper, on its last template", "0.91", "3.3", "0.99"]
    return [
        f"## GPT-2 on the last template ({task['n']} test prompts)",
        format_table(
            ["", "accuracy", "logit difference", "fraction positive"], [measured, published]
        ),
    ]


def format_figure2_section(correlations: Correlations) -> list[str]:
    rows = []
    for name, values in correlations.items():
        low, high = PAPER_FIGURE2[name]
        median = figures.format_median(values)
        rows.append([FIGURE2_TITLES[name], median, len(values), f"{low} to {high}"])
    return [
        "## What predicts an SAE's edits?",
        CAPTIONS["figure2"],
        "![Figure 2](figure2.png)",
        format_table(
            ["edit distance against", "median correlation", "sites", "most of the paper's"], rows
        ),
    ]


def format_figure3_section(saes: Rows) -> list[str]:
    lines = []
    for attribute, peaks in PAPER_FIGURE3.items():
        for variant, rows in figures.select_chosen_saes(saes, attribute).items():
            cosine = figures.format_median([row["cosine"] for row in rows])
            chance = figures.format_median([row["chance"] for row in rows if "chance" in row])
            lines.append([attribute, variant, cosine, chance, str(peaks.get(variant, ""))])
    return [
        "## How close are SAE features to supervised ones?",
        CAPTIONS["figure3"],
        "![Figure 3](figure3.png)",
        format_table(
            ["attribute", "variant", "our median", "by chance", "the paper's peak"], lines
        ),
    ]


def format_examples_section(examples: Rows, edits: Rows) -> list[str]:
    """The gated SAEs' aware edits, or if `examples` has none, those of its last method."""
    method, regime = "gated", "aware"
    if (method, regime) not in group_rows(examples, "method", "regime"):
        method, regime = examples[-1]["method"], examples[-1]["regime"]
    examples_by_edit = group_rows(examples, "cross_section", "method", "regime")
    paragraphs = [
        f"## Example edits ({figures.format_method(method)}, {regime})",
        CAPTIONS["examples"],
    ]
    for edit in group_rows(edits, "method", "regime")[method, regime]:
        section = edit["cross_section"]
        rows = examples_by_edit.get((section, method, regime), [])
        title = figures.format_section(section).replace("\n", " ")
        failure_count = round((1 - edit["accuracy"]) * edit["n"])
        paragraphs += [
            f"### {title}: edit {figures.ATTRIBUTES[edit['attribute']]}",
            f"{failure_count} of {edit['n']:.0f} edits fail.",
        ]
        if not any(row["success"] for row in rows):
            paragraphs.append("No successful edit changes the prediction.")
        if rows:
            paragraphs += [format_example_table(rows), *format_exchange_details(rows)]
    return paragraphs


def format_example_label(example: dict[str, Any]) -> str:
    return f"{example['index']:.0f}: {'success' if example['success'] else 'failure'}"


def format_example_table(examples: Rows) -> str:
    rows = []
    for example in examples:
        sentences = [format_code_span(example[name]) for name in ("prompt", "counterfactual")]
        tokens = [format_code_span(example[name]) for name in ("before", "after", "truth")]
        rows.append([format_example_label(example), "<br>".join(sentences), *tokens])
    header = ["test prompt", "prompt, and counterfactual", "before", "after", "ground truth"]
    return format_table(header, rows)


def format_exchange_details(examples: Rows) -> list[str]:
    """A collapsed table with a row for each site, and a column for each example."""
    columns = [examples[0]["sites"].split()]
    for example in examples:
        pairs = zip(example["removed"].split(), example["added"].split())
        columns.append([f"{removed} → {added}" for removed, added in pairs])
    return [
        "<details><summary>Features exchanged at each site: removed → added</summary>",
        format_table(["site", *map(format_example_label, examples)], zip(*columns)),
        "</details>",
    ]


CAPTIONS = {
    "examples": f"""\
An edit succeeds if GPT-2's next token *after* it is the *ground truth*: the token that it gives
with the counterfactual's activations patched in, which need not be a name. In the order in which
the test prompts were drawn, each table has the first {EXAMPLE_COUNT} successes that changed the
prediction, and the first {EXAMPLE_COUNT} failures. [examples.csv](examples.csv) has the same for
every SAE method. Where no feature was active, a table says `none`. To see an aware edit's feature,
run `python examples/features.py --run DIR --variant VARIANT --site SITE --feature N`.""",
    "figure1": """\
Each panel edits one cross-section of the circuit. *Accuracy* is how often GPT-2's next token after
the edit is the one that it gives with the counterfactual's activations patched in. *Magnitude* is
the removed feature's fraction of the reconstruction. A good edit is accurate and small, so lies at
the lower right. Points to the left of the dotted line do worse than making no edit.""",
    "figure2": """\
At each site we rank the gated SAEs, at every penalty and checkpoint, by how far their edits land
from the counterfactual activation. We rank them again by a measure that needs no edit: the number
of active features (L0), or how far their reconstructions change GPT-2's lead of the right name over
the wrong one (the logit difference). The bars count sites by how well the two rankings agree. Near
1, the measure tells good editors from bad ones. Near 0, it says nothing.""",
    "figure3": """\
For each feature of a site's chosen SAE, we take its largest cosine with a supervised vector, and
average that over all features, also those that are never active. The grey band is what random
directions get. It lies higher for IO, which has a vector for every name. A high value means that
*many* features point like supervised vectors, whereas an edit needs *one* that carries the whole
attribute. So an SAE can be nearest here and still edit worst, as vanilla ones are and do.""",
}
