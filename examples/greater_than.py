"""The same experiment on another task: greater-than (Hanna et al., 2023).

    The war lasted from the year 1732 to the year 17  ->  33, 34, ... or 99

We edit the start year, 32, in the seven heads that Hanna et al. found to carry it to the last
token. This needs only hooks.py, sae.py, supervised.py and editing.py, and no results of run_all.py.

To study your own task, copy it. Parts 1 and 2 define the task: prompts, counterfactuals, sites and
answers. Parts 3 and 4 only need your attribute in place of the year. Part 5 draws years.

With the sparsities that suit IOI (Makelov, 2024), SAEs do worse here than supervised features. They
spread a year over several features, as the figure shows, and an edit exchanges only one. So we
also try exchanging two, and sparser SAEs.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

with suppress(ImportError):  # not needed once this file is copied beside the four below
    import _project  # noqa: F401

import editing
import hooks
import sae
import supervised

# ---- 1. Prompts, each with a counterfactual that changes only the year ----

TEMPLATE = "<|endoftext|>The {noun} lasted from the year {century}{year:02} to the year {century}"
NOUNS = """
alliance blockade boom construction crisis debate drought empire famine feud inquiry journey
marriage occupation plague rebellion siege truce voyage war
""".split()
CENTURIES = range(11, 18)


class Story(NamedTuple):
    noun: str
    century: int
    year: int
    new_year: int  # the counterfactual's


def draw_stories(tokenizer: Any) -> list[Story]:
    """Every sentence once, shuffled, so that sets cut from this list share none."""
    rng, stories = random.Random(0), []
    for century in CENTURIES:
        # GPT-2 must read "1732" as " 17" and "32". It reads some years otherwise.
        years = [
            year
            for year in range(2, 99)
            if tokenizer.tokenize(f" {century}{year:02}")[1:] == [f"{year:02}"]
        ]
        for noun in NOUNS:
            for year in years:
                new_year = rng.choice([other for other in years if abs(other - year) >= 10])
                stories.append(Story(noun, century, year, new_year))
    rng.shuffle(stories)
    return stories


def make_counterfactual(story: Story) -> Story:
    return story._replace(year=story.new_year, new_year=story.year)


def split_stories(stories: list[Story], n: int) -> tuple[list[Story], list[Story]]:
    """Split off n stories, and keep their counterfactuals out of the rest, which we train on."""
    taken, rest = stories[:n], stories[n:]
    targets = {(story.noun, story.century, story.new_year) for story in taken}
    return taken, [s for s in rest if (s.noun, s.century, s.year) not in targets]


# ---- 2. The sites, and what we read off the output ----

# To find your own, patch in one head at a time from the counterfactuals, and see which matter.
HEADS = [(5, 1), (5, 5), (6, 9), (7, 10), (8, 8), (8, 11), (9, 1)]  # (layer, head)
END = 12  # the last token's position. If your prompts differ in length, give a list of them.
SITES: list[hooks.Site] = [("z", layer, head, END) for layer, head in HEADS]


class Task:
    """GPT-2, seen through the seven heads. Activations are (site, prompt, d_head)."""

    def __init__(self, device: str, map: Callable = map) -> None:
        self.map = map  # runs independent jobs, and may be a thread pool's
        self.device, bf16 = device, sae.has_fast_bf16(torch.device(device))
        self.model, self.tokenizer = hooks.load_gpt2(device=device, bf16=bf16)
        # Distances between raw activations mean little, so we work in each head's coordinates.
        each = [hooks.coordinates(self.model, kind, layer, head) for kind, layer, head, _ in SITES]
        self.origin = torch.stack([origin for origin, _ in each])[:, None].cpu()
        self.basis = torch.stack([basis for _, basis in each]).cpu()

    def tokenize(self, stories: list[Story]) -> Tensor:
        texts = [TEMPLATE.format(**story._asdict()) for story in stories]
        return self.tokenizer(texts, return_tensors="pt").input_ids

    def record_activations(self, stories: list[Story]) -> Tensor:
        a = hooks.capture(self.model, self.tokenize(stories), SITES, map=self.map)
        return (a - self.origin) @ self.basis

    def predict_end_years(self, stories: list[Story], edits: list[Tensor]) -> Tensor:
        """Under each edit, the probabilities among just "00" to "99": (edit, prompt, year)."""
        years = self.tokenizer.convert_tokens_to_ids([f"{year:02}" for year in range(100)])
        patches = [(SITES, a @ self.basis.inverse() + self.origin) for a in edits]
        tokens, logits_of = self.tokenize(stories), torch.tensor(years)
        logits = hooks.run_patches(self.model, tokens, END, patches, logits_of, map=self.map)
        return logits.softmax(-1)


class Pair(NamedTuple):
    """What an edit is asked to do at one site."""

    a: Tensor  # (prompt, d_head)
    a_target: Tensor  # the same on the counterfactuals
    old: Tensor  # (prompt,) the years
    new: Tensor


def record_pairs(task: Task, stories: list[Story]) -> list[Pair]:
    """One for each site."""
    a = task.record_activations(stories)
    a_target = task.record_activations([make_counterfactual(story) for story in stories])
    old = torch.tensor([story.year for story in stories])
    new = torch.tensor([story.new_year for story in stories])
    return [Pair(a[site], a_target[site], old, new) for site in range(len(SITES))]


# ---- 3. SAEs: train a sweep, and choose one for each site ----

SWEEPS: dict[str, tuple[str, list[float]]] = {  # the variant, and its values of λ or k
    "topk, as for IOI": ("topk", [3]),
    "gated, as for IOI": ("gated", [0.5, 1, 2.5, 5]),
    "topk, sparser": ("topk", [1, 2]),
    "gated, sparser": ("gated", [8, 11]),
}
REGIMES = ("blind", "aware", "one number", "agnostic", "agnostic twice")  # see editing.py


class Editor(NamedTuple):
    """An SAE, and which years its features detect."""

    trained: sae.Trained
    stats: editing.FeatureStats

    def edit(self, pair: Pair, regime: str) -> Tensor:
        if regime == "one number":  # the aware edit's direction, as far as the counterfactual is
            direction = self.edit(pair, "aware") - pair.a
            return editing.copy_along(pair.a, direction, pair.a_target)
        f, u = self.trained.encode(pair.a), self.trained.W_dec
        f_target = self.trained.encode(pair.a_target)
        if regime == "blind":
            exchanges = [editing.blind(f, self.stats, pair.old, pair.new)]
        elif regime == "aware":
            exchanges = [editing.aware(f, f_target, self.stats, pair.old, pair.new)]
        else:
            count = 2 if regime == "agnostic twice" else 1
            exchanges = editing.agnostic_several(pair.a, pair.a_target, f, f_target, u, count)
        return editing.apply_several(pair.a, exchanges, u)


def train_editors(a_train: Tensor, years: Tensor, steps: int, task: Task) -> dict[tuple, list]:
    """For each (variant, sparsity) of the sweeps, an editor for each site."""
    # Have a few features for each value of the attribute. These betas suit a short schedule.
    recipe: dict = {"features": 256, "steps": steps, "betas": (0.5, 0.95)}
    names = [f"{layer}.{head}" for layer, head in HEADS]

    def train_sites(job: tuple[str, float]) -> list[Editor]:
        stack = sae.train(a_train.to(task.device), *job, names=names, **recipe).cpu()
        editors = []
        for trained, a in zip(stack, a_train):
            editors.append(Editor(trained, editing.interpret(trained.encode(a), years)))
        return editors

    jobs = [(variant, sparsity) for variant, sweep in SWEEPS.values() for sparsity in sweep]
    return dict(zip(jobs, task.map(train_sites, jobs)))


def choose_editor(editors: Sequence[Editor], pair: Pair, regime: str) -> Editor:
    """The one whose edits land nearest to the counterfactual. Never give it test prompts."""
    return min(editors, key=lambda e: editing.distance(e.edit(pair, regime), pair.a_target).item())


# ---- 4. The experiment ----

PLOTTED_SITE = HEADS.index((9, 1))  # the site whose activation moves furthest when the year changes


def run_experiment(
    task: Task, n_train: int = 4000, n_selection: int = 300, n_test: int = 500, steps: int = 1500
) -> tuple[dict[str, Tensor], Figure]:
    """The end years' probabilities under the ground truth and each edit, and the figure."""
    test_stories, rest = split_stories(draw_stories(task.tokenizer), n_test)
    selection_stories, rest = split_stories(rest, n_selection)
    train_stories = rest[:n_train]
    print("Recording activations ...")
    test, selection = record_pairs(task, test_stories), record_pairs(task, selection_stories)
    a_train = task.record_activations(train_stories)
    years = torch.tensor([story.year for story in train_stories])

    edits = {"truth": [pair.a_target for pair in test], "no edit": [pair.a for pair in test]}
    edits["supervised"], edits["supervised, one number"] = [], []
    for a, pair in zip(a_train, test):
        edited = supervised.fit(a, {"year": years}).edit(pair.a, "year", pair.old, pair.new)
        edits["supervised"].append(edited)
        # Keep the supervised direction, but read the step's length off the counterfactual.
        rescaled = editing.copy_along(pair.a, edited - pair.a, pair.a_target)
        edits["supervised, one number"].append(rescaled)

    print("Training SAEs ...")
    all_editors = train_editors(a_train, years, steps, task)
    shown = {}
    for name, (variant, sweep) in SWEEPS.items():
        editors = list(zip(*(all_editors[variant, sparsity] for sparsity in sweep)))  # by site
        for regime in REGIMES:
            chosen = [choose_editor(each, pair, regime) for each, pair in zip(editors, selection)]
            edits[f"{name}, {regime}"] = [e.edit(pair, regime) for e, pair in zip(chosen, test)]
        plotted = choose_editor(editors[PLOTTED_SITE], selection[PLOTTED_SITE], "aware")
        shown[name] = plotted.trained.encode(a_train[PLOTTED_SITE])

    probabilities = task.predict_end_years(
        test_stories, [torch.stack(edit) for edit in edits.values()]
    )
    return dict(zip(edits, probabilities)), draw_features(shown, years)


# ---- 5. Scores and the figure ----


def print_scores(probabilities: dict[str, Tensor]) -> None:
    """Accuracy compares the likeliest year with the ground truth's, total variation all 100."""
    truth = probabilities["truth"]
    expected_year, baseline = truth.argmax(1), probabilities["supervised"].argmax(1)
    print(f"\n{'':38}{'accuracy':22}{'minus supervised':25}total variation")
    for name, p in probabilities.items():
        if name == "truth":
            continue
        accuracy = editing.accuracy(p.argmax(1), expected_year)
        advantage = editing.advantage(p.argmax(1), baseline, expected_year)
        variation = editing.mean_with_interval(editing.total_variation(p, truth))
        print(f"{name:38}", end="")
        print("{:.3f} [{:.3f}, {:.3f}]  ".format(*accuracy), end="")
        print("{:+.3f} [{:+.3f}, {:+.3f}]  ".format(*advantage), end="")
        print("{:.3f} [{:.3f}, {:.3f}]".format(*variation))
    print("Blind edits are told only the two years, as the supervised edit is. Brackets are 95%.")


def draw_features(features: dict[str, Tensor], years: Tensor) -> Figure:
    """For each SAE, a row for each feature that is usually active in one of the years 00 to 39."""
    figure = Figure((13, 4.6), layout="constrained")
    axes = figure.subplots(1, len(features))
    shown = torch.arange(40)
    for ax, (name, f) in zip(axes, features.items()):
        active = (f > 0).float()  # (prompt, feature)
        fractions = torch.stack([active[years == year].mean(0) for year in shown], dim=1)
        fractions = fractions.nan_to_num()  # (feature, year). Years 00 and 01 never occur.
        fractions = fractions[fractions.amax(1) > 0.5]
        mean_year = (fractions * shown).sum(1) / fractions.sum(1)
        in_order = fractions[mean_year.argsort()].numpy()
        image = ax.imshow(in_order, "Blues", vmin=0, vmax=1, aspect="auto")
        ax.set(title=f"{name}\n{active.sum(1).mean():.1f} active per prompt", xlabel="start year")
    axes[0].set_ylabel(
        "features of head {}.{}, in order of their years".format(*HEADS[PLOTTED_SITE])
    )
    figure.colorbar(image, label="fraction of that year's prompts where it is active")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/greater_than.png"))
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    # Give each core whole jobs. By default PyTorch splits each operation among the cores, and then
    # they all wait for any core that another program is using.
    worker_count = torch.get_num_threads() if args.device == "cpu" else 1
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(worker_count)
    probabilities, figure = run_experiment(Task(args.device, pool.map))
    print_scores(probabilities)
    figure.savefig(args.out, dpi=130)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
