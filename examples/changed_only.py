"""Does the accuracy mean anything?

Where the ground-truth patch leaves the prediction alone, doing nothing is scored as a success.
So score only the prompts whose prediction it changes. Then train gated and topK SAEs from three
seeds, to see how much of a difference between methods is chance.
"""

from collections import defaultdict
from dataclasses import replace

import _project  # noqa: F401
from _shared import Study, build_parser, compute_mean_accuracy, find_run

import editing
import run_all
from support import report
from support.errors import command_context


def print_changed_prompt_scores(study: Study) -> None:
    methods = study.build_methods()
    choices = study.chosen["topk", "agnostic"]
    methods["random", "any"] = run_all.make_sae_method(study.saes, choices, study.data, "random")
    outcomes = study.steer(methods)
    unedited = outcomes.pop(("no_edit", "any"))
    changed = [outcome.predicted != outcome.truth for outcome in unedited]

    rows = [["prompts changed", *(str(int(mask.sum())) for mask in changed)]]
    for label, by_section in outcomes.items():
        row = ["/".join(label)]
        for outcome, mask in zip(by_section, changed):
            if mask.any():
                scores = editing.accuracy(outcome.predicted[mask], outcome.truth[mask])
                row.append("{:.2f} [{:.2f}, {:.2f}]".format(*scores))
            else:
                row.append("undefined")
        rows.append(row)
    print(f"Accuracy where the ground truth changes the prediction, of {len(changed[0])}")
    print(report.format_table(["", *study.sections], rows))


def print_seed_ranges(run: run_all.Run) -> None:
    accuracies = defaultdict(list)  # label -> for each seed, each cross-section's and their mean
    for seed in range(3):
        settings = replace(run.settings, variants=("gated", "topk"), sae_seed=seed)
        study = Study.train(run.gpt2, settings, run.cache, run.data)
        methods = study.build_methods()
        del methods["no_edit", "any"], methods["supervised", "any"]  # no seed changes these
        for label, outcomes in study.steer(methods).items():
            each = [compute_mean_accuracy([outcome])[0] for outcome in outcomes]
            accuracies[label].append([*each, compute_mean_accuracy(outcomes)[0]])

    rows = []
    for label, seeds in accuracies.items():
        ranges = [f"{min(column):.3f} to {max(column):.3f}" for column in zip(*seeds)]
        rows.append(["/".join(label), *ranges])
    print("\nAccuracy on all prompts: lowest and highest of three training seeds")
    print(report.format_table(["", *run.settings.cross_sections, "mean"], rows))


if __name__ == "__main__":
    with command_context():
        selected_run = find_run(build_parser(__doc__).parse_args(), variants=["gated", "topk"])
        print_changed_prompt_scores(Study.from_run(selected_run))
        print_seed_ranges(selected_run)
