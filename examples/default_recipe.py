"""Does `sae.train(a)` steer on any task, with no tuning?

Each task's SAEs are trained from three seeds with each recipe, and make one aware exchange at
every site. The recipe was tuned on the selection prompts of agreement, greater-than and IOI. The
pronoun and month tasks were written afterwards. IOI needs a run of run_all.py; the others don't.

    python examples/default_recipe.py
    python examples/default_recipe.py --tasks agreement pronoun
    python examples/default_recipe.py --tasks topk-paper    # 80,000 steps for each seed
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import _tasks
import own_task
import torch
from _shared import STEERABLE, build_parser, find_run
from _tasks import GPT2, SMOL_LM2, Task
from torch import Tensor

import editing
import run_all
import sae
import supervised
from support import report, validation
from support.errors import command_context
from support.parallel import parallel_map

type Options = dict[str, Any]  # keywords of `sae.train`


class GroupSparse(sae.Gated):
    """Adds a penalty on each feature's root mean square over the batch: a group lasso.

    Splitting a feature into n that are each active on a part of its examples multiplies that
    penalty by √n. So this SAE prefers a few frequent features, where the default prefers rare ones.
    """

    vmaps = True

    def loss(self, a: Tensor) -> Tensor:
        gate, _ = self.gate_and_f(a)
        root_mean_square = (gate.float().square().mean(0) + 1e-8).sqrt()  # (feature,)
        return super().loss(a) + 0.8 * self.sparsity * root_mean_square.sum()


def list_recipes(d: int) -> dict[str, Options]:
    group_sparse = {
        "variant": "groupsparse",
        "sparsity": 0.5 * (d / 64) ** 0.5,
        "features": 64,
        "steps": 600,
        "learning_rate": 0.03 * 64 / d,
        "betas": (0.5, 0.95),
        "resample_at": (),
    }
    return {"default": {}, "topk": {"variant": "topk"}, "group-sparse": group_sparse}


class Edit(NamedTuple):
    a: Tensor  # (site, prompt, d)
    magnitude: float
    l0: float


def edit_with_saes(task: Task, options: Options, exchange_counts: Sequence[int]) -> list[Edit]:
    """One aware exchange, and then an agnostic edit with each of `exchange_counts`."""
    options = {"names": [str(site) for site in range(len(task.a))], **options}
    stack = sae.train(task.a_train, **options)
    edited: list[list[Tensor]] = []  # by site, then by edit
    weights, l0s = [], []
    for trained, a_train, a, a_target in zip(stack, task.a_train, task.a, task.a_target):
        f, f_target, u = trained.encode(a), trained.encode(a_target), trained.W_dec
        stats = editing.interpret(run_all.encode_in_chunks(trained, a_train), task.labels)
        aware = editing.aware(f, f_target, stats, task.old, task.new)
        edited.append([editing.apply(a, aware, u)])
        for count in exchange_counts:
            exchanges = editing.agnostic_several(a, a_target, f, f_target, u, count)
            edited[-1].append(editing.apply_several(a, exchanges, u))
        weights.append(editing.weight(f, aware, u))
        l0s.append(sae.measure(trained, a, f)["l0"].item())
    magnitude = torch.stack(weights).nanmean().item()
    return [Edit(torch.stack(sites), magnitude, fmean(l0s)) for sites in zip(*edited)]


def edit_with_labels(task: Task) -> Edit:
    """Its magnitude is the old value's fraction of the centred activation, as an SAE's is."""
    edited, weights = [], []
    for a_train, a in zip(task.a_train, task.a):
        dictionary = supervised.fit(a_train, {"attribute": task.labels})
        edited.append(dictionary.edit(a, "attribute", task.old, task.new))
        centred, part = a - dictionary.mean, dictionary.lookup("attribute", task.old)
        weights.append((part * centred).sum(1) / centred.square().sum(1))
    return Edit(torch.stack(edited), torch.stack(weights).mean().item(), l0=1)


def score_recipes(
    task: Task, recipes: dict[str, Options], seed_count: int, exchange_counts: Sequence[int] = ()
) -> list[list[str]]:
    """A table row for each method, with its mean and range over the seeds."""

    def edit_with_recipe(job: tuple[str, int]) -> list[Edit]:
        name, seed = job
        return edit_with_saes(task, recipes[name] | {"seed": seed}, exchange_counts)

    jobs = [(name, seed) for name in recipes for seed in range(seed_count)]
    results = parallel_map(edit_with_recipe, jobs)
    edits = {"no edit": [Edit(task.a, 0, 0)], "supervised": [edit_with_labels(task)]}
    regimes = ["", *(f", {count} agnostic exchanges" for count in exchange_counts)]
    for (name, _), by_regime in zip(jobs, results):
        for regime, edit in zip(regimes, by_regime):
            edits.setdefault(name + regime, []).append(edit)

    scores = iter(task.score([edit.a for by_seed in edits.values() for edit in by_seed]))
    rows = []
    for method, by_seed in edits.items():
        accuracies = [next(scores) for _ in by_seed]
        accuracy = f"{fmean(accuracies):.3f}"
        seed_range = f"{min(accuracies):.3f} to {max(accuracies):.3f}"
        magnitude = f"{fmean(edit.magnitude for edit in by_seed):.2f}"
        l0 = f"{fmean(edit.l0 for edit in by_seed):.1f}"
        rows.append([method, accuracy, seed_range, magnitude, l0])
    return rows


def print_rows(title: str, rows: list[list[str]]) -> None:
    header = [title, "accuracy", "range over seeds", "magnitude", "L0"]
    print(report.format_table(header, rows), end="\n\n", flush=True)


def compare_recipes(title: str, build_task: Callable[[], Task], seed_count: int) -> None:
    task = build_task()
    d = task.a.shape[-1]
    exchange_counts = [4] if d > 64 else []
    print_rows(title, score_recipes(task, list_recipes(d), seed_count, exchange_counts))


def compare_on_ioi(args: argparse.Namespace, seed_count: int) -> None:
    """The default recipe on raw activations. The run's report has its own gated SAEs."""
    run = find_run(args, STEERABLE)
    for name in run.settings.cross_sections:
        task = _tasks.build_ioi_task(run, run.data, name)
        print_rows(name, score_recipes(task, {"default": {}}, seed_count))


def score_topk_seeds(args: argparse.Namespace, section: str, preset: str, seed_count: int) -> None:
    """TopK with k = 3, as a preset of run_all.py trains it."""
    run = find_run(args, [section])
    settings = replace(run_all.PRESETS[preset], device="cpu", variants=["topk"])
    prompts = run_all.draw_prompts(
        run.gpt2.tokenizer, replace(run.settings, train_prompts=settings.train_prompts)
    )
    data = run_all.record_data(run.gpt2, prompts, run.settings.cross_sections, run.cache)
    options = run_all.build_sweep("topk", validation.resolve_settings(settings)).options
    sites = run.settings.cross_sections[section].sites
    origins, bases = zip(*(data.coordinates[site] for site in sites))
    options |= {"variant": "topk", "sparsity": 3, "names": sites, "checkpoints": []}
    options["coordinates"] = torch.stack(origins), torch.stack(bases)
    task = _tasks.build_ioi_task(run, data, section)
    print_rows(f"{section}, {preset} preset", score_recipes(task, {"topk": options}, seed_count))


def main() -> None:
    pair_task = partial(_tasks.build_pair_task, GPT2)
    builders: dict[str, Callable[[], Task]] = {
        "agreement": partial(_tasks.build_agreement_task, GPT2),
        "agreement-smollm2": partial(_tasks.build_agreement_task, SMOL_LM2),
        "greater-than": _tasks.build_greater_than_task,
        "residual": partial(pair_task, own_task.SENTENCE_PAIRS, [("resid", 8, None)]),
        "pronoun": partial(pair_task, _tasks.PRONOUN_PAIRS),
        "month": partial(pair_task, _tasks.list_month_pairs()),
    }
    names = [*builders, "ioi", "topk-default", "topk-paper"]
    parser = build_parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=names, default=names[:-1])
    parser.add_argument("--seeds", type=int, choices=range(1, 21), metavar="N", help="default: 3")
    args = parser.parse_args()
    for name in args.tasks:
        if name == "ioi":
            compare_on_ioi(args, args.seeds or 3)
        elif name == "topk-default":
            score_topk_seeds(args, "ind_dt_out", "default", args.seeds or 4)
        elif name == "topk-paper":
            score_topk_seeds(args, "si_out", "paper", args.seeds or 3)
        else:
            compare_recipes(name, builders[name], args.seeds or 3)


if __name__ == "__main__":
    with command_context():
        main()
