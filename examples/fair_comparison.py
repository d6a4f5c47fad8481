"""Do SAEs edit as well as supervised features, when both are told the same things?

The paper's SAE edits read a coefficient off the counterfactual activation, and its supervised
edit does not. Here every method is scored at each of three levels, by what it sees:

    counterfactual   the very activation that the ground truth patches in
    donor            a training prompt's that has the new value, and is otherwise unrelated
    labels           no activation: only the prompt's labels, and the new value

With the counterfactual, copying everything is perfect, so a method can't lose by changing too much.
With a donor it can: only an edit that takes the attribute *and nothing else* does well.

Where a method has a choice to make (λ, k, a scale, a number of clusters), it takes at each site
and level whichever lands nearest to the true counterfactual on the selection prompts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import _baselines
import _das
import _project  # noqa: F401
import matplotlib
import torch
from _baselines import Editor, apply_change
from _shared import (
    STEERABLE,
    Study,
    build_parser,
    compute_advantage,
    compute_mean_accuracy,
    find_run,
    format_interval,
)
from torch import Tensor

import editing
import run_all
from run_all import Edit, Pair, Split
from support import figures, files, parallel, report, run_directory, tables
from support.cache import hash_code, load_or_compute
from support.errors import command_context
from support.tables import Rows

LEVELS = ("counterfactual", "donor", "labels")
WITH_SOURCE = LEVELS[:2]
CLUSTER_COUNTS = (2, 8, 64, 512)
SCALES = (0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.35, 1.5)


class Entry(NamedTuple):
    sees: str
    family: str
    method: str


def draw_donors(train_labels: Tensor, new_values: Tensor) -> Tensor:
    """For each of `new_values`, a random training prompt that has it."""
    rng = torch.Generator().manual_seed(0)
    donors = torch.empty_like(new_values)
    for value in new_values.unique():
        candidates = torch.where(train_labels == value)[0]
        picks = torch.randint(len(candidates), (int((new_values == value).sum()),), generator=rng)
        donors[new_values == value] = candidates[picks]
    return donors


def build_views(data: run_all.Data, split: Split, site: str, attribute: str) -> dict[str, Pair]:
    """The same edits as each level sees them. What a level may not see is not in its pair."""
    pair = data.get_pair(split, site, attribute)
    pair = pair._replace(labels=pair.labels | {"template": split.prompts.template})
    donors = draw_donors(data.train.prompts.labels[attribute], pair.new)
    return {
        "counterfactual": pair,
        "donor": pair._replace(a_target=data.train.a[site][donors]),
        "labels": pair._replace(a_target=None),  # type: ignore[arg-type]
    }


# ---- The candidates: each method's ways of editing one site ----


class Candidate(NamedTuple):
    levels: Sequence[str]  # where it is defined
    method: str
    editors: list[Editor]  # the method's settings, of which selection picks one
    scales: Sequence[float] = (1.0,)  # and one of these, to multiply the edit's change by


# Given a cross-section's name, and a pair at one of its sites
Family = Callable[[str, Pair], Iterator[Candidate]]


def make_supervised_family(study: Study) -> Family:
    interactions = _baselines.Interactions(study.data.train.prompts)
    corrections = train_das(study)

    def list_candidates(section: str, pair: Pair) -> Iterator[Candidate]:
        difference = partial(_baselines.compute_mean_difference, study.dictionaries[pair.site])
        yield Candidate(LEVELS, "mean difference", [partial(apply_change, difference)])
        yield Candidate(LEVELS, "scale tuned", [partial(apply_change, difference)], SCALES)
        regression = interactions.fit(study.data.train.a[pair.site] @ pair.basis)
        yield Candidate(LEVELS, "interactions", [partial(apply_change, regression)])
        row = study.sections[section].sites.index(pair.site)
        for level in WITH_SOURCE:
            learned = partial(
                compute_das_change, difference, corrections[f"{section}/{level}"][row]
            )
            yield Candidate([level], "DAS", [partial(apply_change, learned)])

    return list_candidates


def make_sae_family(study: Study) -> Family:
    train = study.data.train

    def list_candidates(section: str, pair: Pair) -> Iterator[Candidate]:
        for variant in study.settings.variants:
            for trained in study.saes[pair.site, variant]:
                f_train = run_all.encode_in_chunks(trained, train.a[pair.site])
                stats = editing.interpret(f_train, train.prompts.labels[pair.attribute])
                editors = _baselines.make_sae_editors(trained, stats)
                for way in ("agnostic", "aware", "one number"):
                    yield Candidate(WITH_SOURCE, f"{variant}, {way}", [editors[way]])
                yield Candidate(["labels"], f"{variant}, blind", [editors["blind"]])
                yield Candidate(["labels"], f"{variant}, scale tuned", [editors["blind"]], SCALES)
                if variant == "gated":  # it takes time, so only for the best variant
                    in_context = _baselines.make_context_editors(
                        trained, f_train, train.prompts, pair.attribute
                    )
                    yield Candidate(["labels"], "gated, in context", in_context)

    return list_candidates


def make_control_family(study: Study) -> Family:
    frozen = train_frozen(study)

    def list_candidates(section: str, pair: Pair) -> Iterator[Candidate]:
        yield Candidate(LEVELS, "no edit", [lambda pair: pair.a])
        yield Candidate(WITH_SOURCE, "copy it all", [lambda pair: pair.a_target])
        a_train = study.data.train.a[pair.site]
        difference = partial(_baselines.compute_mean_difference, study.dictionaries[pair.site])
        component = _baselines.make_pca_change(a_train @ pair.basis, difference)
        yield Candidate(LEVELS, "PCA", [partial(apply_change, component)])

        # These edit as SAEs do, in whichever of the SAEs' ways suits them.
        sae_like_models = [
            ("k-means", _baselines.KMeans(a_train, pair.basis, k)) for k in CLUSTER_COUNTS
        ]
        sae_like_models += [("frozen decoder", trained) for trained in frozen[pair.site, "frozen"]]
        for method, model in sae_like_models:
            editors = _baselines.make_sae_editors(
                model, run_all.compute_feature_stats(model, study.data, pair)
            )
            yield Candidate(WITH_SOURCE, method, [editors["aware"], editors["one number"]])
            yield Candidate(["labels"], method, [editors["blind"]], SCALES)

    return list_candidates


def compute_das_change(difference: _baselines.Change, correction: Tensor, pair: Pair) -> Tensor:
    return _das.correct_direction(difference(pair), correction)


def train_frozen(study: Study) -> run_all.SAEs:
    """SAEs with frozen decoders, on the schedule of the run's gated ones."""
    sweeps = {"frozen": _baselines.Frozen.sweep}
    settings = replace(study.settings, variants=["frozen"], sweeps=sweeps)
    return run_all.train_saes(study.data, settings, study.cache)


def record_das_split(study: Study, prompt_count: int) -> Split:
    """The first training prompts. A run records counterfactuals only for its other splits."""
    train, sections = study.data.train, study.sections
    prompts = train.prompts[:prompt_count]
    a = {site: values[:prompt_count] for site, values in train.a.items()}
    a_target = {}
    for attribute in {section.attribute for section in sections.values()}:
        changed = prompts.counterfactual(attribute)
        a_target[attribute] = run_all.record_split(
            study.gpt2, "das", changed, sections, study.cache, counterfactuals=False
        ).a
    return Split(prompts, a, a_target)


def train_das(study: Study) -> run_all.Tensors:
    data = study.data
    split = record_das_split(study, _das.PROMPT_COUNT)
    sections = {}
    for name, (attribute, sites) in study.sections.items():
        views = [build_views(data, split, site, attribute) for site in sites]
        pairs = [view["counterfactual"] for view in views]
        basis = torch.stack([pair.basis for pair in pairs])
        sources = {
            level: torch.stack([view[level].a_target for view in views]) @ basis
            for level in WITH_SOURCE
        }
        differences = [
            _baselines.compute_mean_difference(study.dictionaries[p.site], p) for p in pairs
        ]
        sections[name] = _das.Section(
            sites,
            basis,
            a=torch.stack([pair.a for pair in pairs]) @ basis,
            difference=torch.stack(differences),
            sources=sources,
        )
    prompts = split.prompts
    # DAS calls only _das.py, editing.py and the model, whose key has a probe.
    key = [study.gpt2.compute_key(), hash_code(_das, editing), vars(prompts), sections]
    train = partial(_das.train_corrections, study.gpt2, prompts, sections)
    return load_or_compute(study.cache, "das-corrections", key, train)


# ---- The comparison ----


class Edited(NamedTuple):
    a: Tensor  # the test prompts' activations
    distance_left: float  # to the counterfactual's, as a fraction of the distance before the edit


class Attempt(NamedTuple):
    distance: float  # that it left on the selection prompts
    editor: Editor
    scale: float


def scale_edit(a: Tensor, edited: Tensor, scale: float) -> Tensor:
    return torch.lerp(a, edited, scale)  # a + scale * (edited - a)


def compute_distance(edited: Tensor, views: dict[str, Pair]) -> float:
    """Whatever an edit sees, it is judged by the counterfactual."""
    return run_all.compute_edit_distance(Edit(edited, magnitude=torch.nan), views["counterfactual"])


def list_attempts(
    candidate: Candidate, selection: dict[str, Pair], level: str
) -> Iterator[Attempt]:
    pair = selection[level]
    for editor in candidate.editors:
        edited = editor(pair)
        for scale in candidate.scales:
            yield Attempt(
                compute_distance(scale_edit(pair.a, edited, scale), selection), editor, scale
            )


def edit_site(
    study: Study, families: dict[str, Family], job: tuple[str, str]
) -> dict[Entry, Edited]:
    """Each method's edits of the test prompts, in the way that did best on selection prompts."""
    section, site = job
    attribute = study.sections[section].attribute
    selection = build_views(study.data, study.data.selection, site, attribute)
    test = build_views(study.data, study.data.test, site, attribute)

    attempts_by_entry: dict[Entry, list[Attempt]] = defaultdict(list)
    for family, list_candidates in families.items():
        for candidate in list_candidates(section, selection["labels"]):
            for level in candidate.levels:
                entry = Entry(level, family, candidate.method)
                attempts_by_entry[entry] += list_attempts(candidate, selection, level)

    before = compute_distance(study.data.test.a[site], test)
    results = {}
    for entry, attempts in attempts_by_entry.items():
        best = min(attempts, key=lambda attempt: attempt.distance)
        pair = test[entry.sees]
        edited = scale_edit(pair.a, best.editor(pair), best.scale)
        results[entry] = Edited(edited, distance_left=compute_distance(edited, test) / before)
    return results


def compare_methods(
    study: Study, families: dict[str, Family]
) -> tuple[Rows, dict[Entry, list[run_all.Outcome]]]:
    jobs = [(name, site) for name, section in study.sections.items() for site in section.sites]
    edits = dict(zip(jobs, parallel.parallel_map(partial(edit_site, study, families), jobs)))
    by_site = {site: results for (_, site), results in edits.items()}  # no two sections share one
    entries = sorted(edits[jobs[0]], key=lambda entry: LEVELS.index(entry.sees))

    def make_method(entry: Entry) -> run_all.Method:
        return lambda pair: Edit(by_site[pair.site][entry].a, magnitude=torch.nan)

    steered = study.steer({(entry.method, entry.sees): make_method(entry) for entry in entries})
    outcomes = {entry: steered[entry.method, entry.sees] for entry in entries}
    rows = []
    for entry in entries:
        accuracy, low, high = compute_mean_accuracy(outcomes[entry])
        left = fmean(
            fmean(by_site[site][entry].distance_left for site in section.sites)
            for section in study.sections.values()
        )
        scores = {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}
        rows.append(entry._asdict() | scores | {"distance_left": left})
    return rows, outcomes


def print_level(level: str, rows: Rows, outcomes: dict[Entry, list[run_all.Outcome]]) -> None:
    """Each method's accuracy, and its paired advantage over the paper's baseline and the best one.

    "Best" is by these same test prompts, which matters only where two baselines are tied.
    """
    supervised = [row for row in rows if row["family"] == "supervised"]
    best = max(supervised, key=lambda row: row["accuracy"])
    baselines = ["mean difference", best["method"]]
    table = []
    for row in rows:
        method_outcomes = outcomes[Entry(level, row["family"], row["method"])]
        cells = [row["method"], row["accuracy"]]
        for baseline in baselines:
            baseline_outcomes = outcomes[Entry(level, "supervised", baseline)]
            cells.append(
                format_interval(compute_advantage(method_outcomes, baseline_outcomes), signed=True)
            )
        cells.append(row["distance_left"])
        cells += [f"{compute_mean_accuracy([outcome])[0]:.2f}" for outcome in method_outcomes]
        table.append(cells)
    header = [f"sees: {level}", "accuracy", *(f"minus {baseline}" for baseline in baselines)]
    header += ["distance left", *(outcome.cross_section for outcome in method_outcomes)]
    print(report.format_table(header, table), end="\n\n")


@matplotlib.rc_context(figures.STYLE)
def draw_comparison(rows: Rows) -> figures.Figure:
    titles = {
        "counterfactual": "The edit sees the\nactivation that it should reach",
        "donor": "It sees another prompt\nthat has the new value",
        "labels": "It is only told\nthe prompts' labels",
    }
    colours = {"supervised": "#000000", "sae": "#0072B2", "control": "#999999"}
    figure = figures.Figure((13, 6.5), layout="constrained")
    for ax, (level, entries) in zip(figure.subplots(1, 3), tables.group_rows(rows, "sees").items()):
        entries = sorted(entries, key=lambda row: row["accuracy"])
        for y, row in enumerate(entries):
            ax.barh(y, row["accuracy"], 0.7, color=colours[row["family"]])
            ax.hlines(y, row["accuracy_low"], row["accuracy_high"], "#E69F00", lw=2)
            ax.text(0.02, y, f"{row['accuracy']:.2f}", color="white", va="center", size=10)
        ax.set_yticks(range(len(entries)), [row["method"] for row in entries])
        ax.set(title=titles[level], xlim=(0, 1), xlabel="fraction of edits that work")
    names = {"supervised": "supervised", "sae": "SAE", "control": "control"}
    handles = [
        figures.make_legend_handle(names[family], colours[family], "s", ms=12) for family in names
    ]
    handles.append(figures.make_legend_handle("95% interval", "#E69F00", "", ls="-", lw=2))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


def print_retrained_scores(run: run_all.Run, sae_seed: int) -> None:
    """Print what the run's recipe scores from another training seed, on the same prompts."""
    settings = replace(run.settings, sae_seed=sae_seed)
    study = Study.train(run.gpt2, settings, run.cache, run.data)
    rows, _ = compare_methods(study, {"sae": make_sae_family(study)})
    print(report.format_table(list(rows[0]), [list(row.values()) for row in rows]))


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--sae-seed", type=int, metavar="N", help="retrain, and score only the SAEs"
    )
    args = parser.parse_args()
    run = find_run(args, STEERABLE)
    if args.sae_seed is not None:
        print_retrained_scores(run, args.sae_seed)
        return

    study = Study.from_run(run)
    families = {
        "supervised": make_supervised_family(study),
        "sae": make_sae_family(study),
        "control": make_control_family(study),
    }
    rows, outcomes = compare_methods(study, families)
    for level, level_rows in tables.group_rows(rows, "sees").items():
        print_level(level, level_rows, outcomes)
    contents = {
        "fair_comparison.csv": files.serialize_csv(rows),
        "fair_comparison.png": figures.render_png(draw_comparison(rows)),
    }
    run_directory.write_outputs(run.out, contents)
    print(f"Wrote fair_comparison.csv and fair_comparison.png to {run.out}")


if __name__ == "__main__":
    with command_context():
        main()
