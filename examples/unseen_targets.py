"""Why did topK "fail catastrophically" on IO in the paper?

The author's code fits F1 scores on prompts made of the first half of the names, and then edits
towards names from the second half. Every feature scores 0 for such a name, so the one to add is
an arbitrary active one. Here the same SAEs make the same edits with F1 scores fitted each way.
"""

import _project  # noqa: F401
import torch
from _shared import Study, build_parser, find_run, format_interval
from torch import Tensor

import editing
import ioi_data
import run_all
from support import figures, report
from support.errors import command_context

VARIANTS = ["vanilla", "gated", "topk"]


def make_aware_method(study: Study, variant: str, rows: Tensor, names: Tensor) -> run_all.Method:
    """The aware edit, with F1 scores from only these rows of the training prompts."""
    train = study.data.train

    def edit(pair: run_all.Pair) -> run_all.Edit:
        trained = study.get_chosen_sae((variant, "aware"), pair)
        f = trained.encode(train.a[pair.site][rows])
        stats = editing.interpret(f, train.prompts.labels["io"][rows], values=names)
        return run_all.edit_with_sae(trained, pair, "aware", stats)

    return edit


def main() -> None:
    run = find_run(build_parser(__doc__).parse_args(), ["nm_out"], VARIANTS)
    study = Study.from_run(run, VARIANTS)
    train, test = study.data.train.prompts, study.data.test.prompts
    words = ioi_data.NAMES[: run.settings.names]
    names = torch.tensor(ioi_data.word_tokens(run.gpt2.tokenizer, words))
    first_half = names[: len(names) // 2]
    first_half_mask = torch.isin(train.labels["io"], first_half)
    first_half_mask &= torch.isin(train.labels["s"], first_half)

    equal_size_mask = (
        torch.arange(len(train)) < first_half_mask.sum()
    )  # is it only that these are fewer?
    fits = {
        "all names": torch.ones_like(first_half_mask),
        "all names, as few prompts": equal_size_mask,
        "no target name": first_half_mask,
    }
    methods = {}
    for variant in VARIANTS:
        for fit, rows in fits.items():
            methods[variant, fit] = make_aware_method(study, variant, rows, names)
    outcomes = study.steer(methods)

    scored = torch.isin(test.labels["io"], first_half) & ~torch.isin(test.other_io, first_half)
    table = []
    for variant in VARIANTS:
        row = [variant]
        for fit in fits:
            [outcome] = outcomes[variant, fit]
            row.append(
                format_interval(editing.accuracy(outcome.predicted[scored], outcome.truth[scored]))
            )
        same_edit = {"cross_section": "nm_out", "method": variant, "regime": "aware"}
        paper_accuracy, _ = figures.get_paper_scores(same_edit)
        table.append([*row, str(paper_accuracy)])
    print(f"Aware accuracy on nm_out, on {scored.sum()} edits from the first half to the second")
    print(report.format_table(["F1 fitted on", *fits, "the paper"], table))


if __name__ == "__main__":
    with command_context():
        main()
