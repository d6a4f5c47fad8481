"""What does Figure 2's correlation with L0 depend on?

Each site's correlation is taken over a set of checkpoints and penalties. Leave out parts of the
set to see which part carries it. With --run, this only reads that run's checkpoints.csv.
"""

import _project  # noqa: F401
import numpy as np
from _shared import build_parser, find_run

import run_all
from support import report, tables
from support.errors import command_context


def format_quartiles(values: list[float]) -> str:
    if not values:
        return "undefined"
    median, low, high = np.percentile(values, [50, 25, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    args = build_parser(__doc__).parse_args()
    run = find_run(args, variants=["gated"])
    if args.run:
        checkpoints = tables.read_rows(run.out / "checkpoints.csv")
    else:  # The run's SAEs are current, but the code that scores them may have changed.
        saes = run.saes(["gated"])
        scored = run_all.score_checkpoints(run.gpt2, saes, run.data, run.settings, run.cache)
        checkpoints = [checkpoint._asdict() for checkpoint in scored]
    subsets = {}
    for step in sorted({row["step"] for row in checkpoints}):
        subsets[f"from step {step:g}"] = [row for row in checkpoints if row["step"] >= step]
    largest = max(row["setting"] for row in checkpoints)
    smaller = [row for row in checkpoints if row["setting"] < largest]
    subsets[f"without lambda = {largest:g}"] = smaller
    subsets["without L0 < 1"] = [row for row in checkpoints if row["l0"] >= 1]

    table = []
    for name, rows in subsets.items():
        by_measure = run_all.compute_correlations(rows)
        table.append(
            [name, format_quartiles(by_measure["l0"]), format_quartiles(by_measure["recovered"])]
        )
    print("Median correlation over sites, with quartiles")
    print(report.format_table(["SAEs included", "with L0", "with recovery"], table))


if __name__ == "__main__":
    with command_context():
        main()
