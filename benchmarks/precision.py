"""Does bf16 change the answers? Score a complete run's SAEs with GPT-2 in bf16, and in fp32."""

from dataclasses import replace

import _project  # noqa: F401
from _shared import Study, build_parser, compute_mean_accuracy, find_run

import run_all
from support import figures, report
from support.errors import command_context


def main() -> None:
    selected_run = find_run(build_parser(__doc__).parse_args(), variants=["gated"])
    accuracies = {}
    for precision in ("bf16", "fp32"):
        run = replace(selected_run, settings=replace(selected_run.settings, precision=precision))
        study = Study.from_run(run)
        outcomes = study.steer(study.build_methods())
        accuracies[precision] = {
            label: compute_mean_accuracy(each)[0] for label, each in outcomes.items()
        }
        scored = run_all.score_checkpoints(run.gpt2, study.saes, run.data, run.settings, run.cache)
        correlations = run_all.compute_correlations([checkpoint._asdict() for checkpoint in scored])
        print(
            f"Figure 2's medians in {precision}:",
            *map(figures.format_median, correlations.values()),
        )

    rows = []
    for label, bf16 in accuracies["bf16"].items():
        fp32 = accuracies["fp32"][label]
        rows.append(["/".join(label), bf16, fp32, bf16 - fp32])
    print(report.format_table(["mean accuracy", "bf16", "fp32", "difference"], rows))


if __name__ == "__main__":
    with command_context():
        main()
