"""Reproduce "Sparse Autoencoders Match Supervised Features for Model Steering on the IOI Task".

    python run_all.py                  # the three figures, in minutes
    python run_all.py --preset smoke   # a quick check that everything runs

`reproduce` is the paper in one function, and the stages that it calls follow in order:

    Section 2     the task and its supervised features   draw_prompts, record_data, fit_dictionaries
    Section 3.1   training SAEs                          train_saes
    Section 3.2   editing, and choosing among SAEs       edit_with_sae, evaluate_saes, choose_saes
    Section 4.1   Figure 1: accuracy and magnitude       steer
    Section 4.2   Figure 2: what predicts good edits     score_checkpoints, compute_correlations
                  Figure 3: SAE and supervised features  compute_cosines
    Appendix A    GPT-2's score on the task              evaluate_task
    Appendix B    features' F1 scores                    compute_feature_stats
    Appendix C    the training schedule                  PRESETS["paper"], build_sweep

A *site* is one head's query, key, value or output at one token: "z9.6@END" is 64 numbers. A
*cross-section* is an attribute to edit and the sites to edit it at (see ioi_data.py). `a` is
activations, `f` an SAE's coefficients and `u` its directions.

Change any line and run it again. Capturing, training and patching are cached, so a stopped run
resumes, and a change repeats only the slow work that it affects. Flags, files, the cache and the
drawing of figures are in support/, which you can skip.
"""

from support import cli

if cli.is_entry_point():
    cli.parse_flags()  # answers --help before the slow imports below

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import editing
import hooks
import ioi_data
import sae
import supervised
from ioi_data import CrossSection, Prompts
from support import files, parallel, run_directory, tables, training, validation
from support.errors import UsageError, command_context
from support.model import GPT2
from support.parallel import StageTimer, parallel_map, progress_bar
from support.saved_saes import SavedSAEs
from support.training import SiteData, Sweep
lazy from support import figures, report

type Tensors = dict[str, Tensor]
type CrossSections = Mapping[str, CrossSection]


@dataclass(frozen=True)
class Settings:
    """Everything but the code that a run's numbers depend on."""

    preset: str = "default"
    model: str = "openai-community/gpt2"
    device: str = "auto"
    precision: str = "auto"
    seed: int = 0

    # Prompts
    templates: Sequence[str] = ioi_data.TEMPLATES
    names: int = len(ioi_data.NAMES)  # how many of ioi_data.NAMES to use
    train_prompts: int = 10_000  # to fit SAEs, dictionaries and F1 scores
    selection_prompts: int = 500  # to choose among SAEs
    test_prompts: int = 1000  # to report
    figure2_prompts: int = 50  # of the test prompts
    # Names from ioi_data.CROSS_SECTIONS, or your own {name: CrossSection}
    cross_sections: Any = tuple(ioi_data.CROSS_SECTIONS)

    # Training
    variants: Sequence[str] = ("vanilla", "gated", "topk")
    sweeps: Mapping[str, Sequence[float]] = field(default_factory=dict)  # else sae.SAE.sweep
    features: int = 512
    batch_size: int = 128
    steps: int | None = None  # this and the next two: else each variant's own, see `get_schedule`
    learning_rate: float | None = None
    betas: Sequence[float] | None = None  # Adam's
    warmup: float = 0.05  # a fraction of the steps, as are the checkpoints
    checkpoints: Sequence[float] = (0.008, 0.016, 0.032, 0.064, 0.25, 1.0)
    keep_checkpoints: Sequence[str] = ("gated",)  # Figure 2 needs these; others just fill the disk
    resampled: Sequence[str] = ("vanilla",)  # on a schedule this short, it hurts gated
    sae_seed: int = 0  # added to the seed, to retrain on the same prompts

    # Editing
    regimes: Sequence[str] = ("agnostic", "aware")
    magnitude_penalty: float = 0.0  # how much a large magnitude counts against an SAE


PAPER_EPOCHS = (1, 2, 4, 8, 16, 32, 64, 128, 500, 750, 1000, 1250, 1500, 2000)
PRESETS = {
    "default": Settings(),
    "smoke": Settings(
        preset="smoke", names=24, train_prompts=600, selection_prompts=48, test_prompts=48,
        figure2_prompts=8, features=64, steps=60, batch_size=64, checkpoints=(0.1, 1.0),
    ),
    "paper": Settings(  # Appendix C
        preset="paper", train_prompts=20_000, test_prompts=5000, figure2_prompts=100,
        steps=80_000, batch_size=512, learning_rate=3e-4, betas=(0.9, 0.999), warmup=0.0,
        checkpoints=[epoch / 2000 for epoch in PAPER_EPOCHS],
        keep_checkpoints=("vanilla", "gated", "topk", "jumprelu"), resampled=("vanilla", "gated"),
        sweeps={"topk": (3, 6, 12, 24)},
    ),
    "tuned": Settings(  # our best recipe: see docs/findings.md
        preset="tuned", train_prompts=20_000, selection_prompts=1000, test_prompts=2000,
        variants=("gated",), sweeps={"gated": (0.1, 0.2, 0.35, 0.6, 1.2, 2.5)}, steps=2000,
        checkpoints=(0.008, 0.064, 1.0), regimes=("agnostic", "aware", "blind"),
        magnitude_penalty=1.0,
    ),
}  # fmt: skip


class Results(NamedTuple):
    test_prompts: Prompts
    tokenizer: Any  # to decode the example edits
    task: dict[str, float]
    schedules: dict[str, dict[str, Any]]
    saes: SavedSAEs
    trials: list[Trial]
    chosen: Chosen
    outcomes: list[Outcome]  # Figure 1
    checkpoints: list[Checkpoint]  # Figure 2
    cosines: list[dict[str, float]]  # Figure 3, one for each trial
    seconds: dict[str, float]


def reproduce(settings: Settings, gpt2: GPT2, cache: Path) -> Results:
    """The paper, in order. `run` has already replaced every automatic value in `settings`."""
    sections, timer = settings.cross_sections, StageTimer()

    # Section 2. Prompts, and the circuit's activations on them and on their counterfactuals.
    prompts = draw_prompts(gpt2.tokenizer, settings)
    data = record_data(gpt2, prompts, sections, cache)
    task = evaluate_task(gpt2, prompts["test"], cache)
    timer.end_stage("capture")

    # Section 2. Supervised features, which are what the SAEs have to match.
    dictionaries = fit_dictionaries(data)

    # Section 3.1. An SAE for every site, variant and sparsity.
    schedules = {variant: get_schedule(variant, settings) for variant in settings.variants}
    saes = train_saes(data, settings, cache)
    timer.end_stage("train")

    # Section 3.2. Evaluate them all on the selection prompts, and choose those that edit best.
    trials = evaluate_saes(saes, data, sections, settings.regimes)
    chosen = choose_saes(trials, settings.magnitude_penalty)
    timer.end_stage("select")

    # Section 4.1, Figure 1. After an edit, does GPT-2 answer as it does under the true patch?
    methods: Methods = {("no_edit", "any"): skip_edit}
    if "topk" in settings.variants:
        methods["random", "any"] = make_sae_method(saes, chosen["topk", "agnostic"], data, "random")
    methods["supervised", "any"] = make_supervised_method(dictionaries)
    for (variant, regime), choices in chosen.items():
        methods[variant, regime] = make_sae_method(saes, choices, data, regime)
    outcomes = steer(gpt2, data, methods, sections, cache)
    timer.end_stage("edit")

    # Section 4.2, Figure 2. Do the usual measures of an SAE predict how well it edits?
    # `compute_correlations` turns these scores into the figure's histograms.
    checkpoints = []
    if "gated" in settings.variants:
        checkpoints = score_checkpoints(gpt2, saes, data, settings, cache)
    timer.end_stage("figure2")

    # Section 4.2, Figure 3. Do the SAEs' features point like the supervised ones?
    cosines = [compute_cosines(saes, trial, data, dictionaries) for trial in trials]

    return Results(
        test_prompts=prompts["test"],
        tokenizer=gpt2.tokenizer,
        task=task,
        schedules=schedules,
        saes=saes,
        trials=trials,
        chosen=chosen,
        outcomes=outcomes,
        checkpoints=checkpoints,
        cosines=cosines,
        seconds=timer.seconds,
    )


# ---- Section 2: the task, the activations and the supervised dictionaries ----


def draw_prompts(tokenizer: Any, settings: Settings, **words: Any) -> dict[str, Prompts]:
    """Three sets of prompts that share no sentence. `words` go to `ioi_data.sample`."""
    words = {"templates": settings.templates, "names": ioi_data.NAMES[: settings.names], **words}
    sizes = {
        "test": settings.test_prompts,
        "selection": settings.selection_prompts,
        "train": settings.train_prompts,
    }
    prompts: dict[str, Prompts] = {}
    for split, count in sizes.items():
        seed = f"{settings.seed} {split}"
        prompts[split] = ioi_data.sample(
            tokenizer, count, seed=seed, avoid=[*prompts.values()], **words
        )
    return prompts


class Split(NamedTuple):
    """Some prompts, and the sites' activations on them."""

    prompts: Prompts
    a: Tensors  # site -> (prompt, 64)
    a_target: dict[str, Tensors]  # attribute -> the same, on its counterfactuals


def record_split(
    gpt2: GPT2,
    name: str,
    prompts: Prompts,
    sections: CrossSections,
    cache: Path,
    counterfactuals: bool = True,
) -> Split:
    # A pass costs about the same however many sites we read, so read all, for later runs too.
    all_sites = ioi_data.sites_of([*ioi_data.CROSS_SECTIONS.values(), *sections.values()])

    def capture(label: str, version: Prompts) -> Tensors:
        located = dict(zip(all_sites, version.locate(all_sites)))
        a = gpt2.capture(label, version.tokens, located, cache)  # hooks.capture, cached
        return {site: a[site] for site in ioi_data.sites_of(sections.values())}

    a_target = {}
    if counterfactuals:
        for attribute in sorted({section.attribute for section in sections.values()}):
            a_target[attribute] = capture(f"{name}-{attribute}", prompts.counterfactual(attribute))
    return Split(prompts, capture(name, prompts), a_target)


class Pair(NamedTuple):
    """An edit's task: at `site`, take `attribute` from `old` to `new`."""

    site: str
    attribute: str
    a: Tensor  # (prompt, 64)
    a_target: Tensor  # the same on the counterfactuals, where a perfect edit would end
    labels: Tensors  # every attribute's value before the edit
    old: Tensor
    new: Tensor
    basis: Tensor  # lengths and angles are measured on a @ basis, whoever makes the edit


@dataclass(frozen=True)
class Data:
    """Raw distances within a head are arbitrary, so lengths are measured in its `coordinates`.

    Those are an origin (64,) and a basis (64, 64): see `hooks.coordinates`. Activations and W_dec
    stay raw, and are multiplied by a basis for measuring. The origin cancels in any difference.
    """

    train: Split
    selection: Split
    test: Split
    coordinates: dict[str, tuple[Tensor, Tensor]]  # by site

    @cached_property
    def bases(self) -> Tensors:
        """Each head's basis, scaled so that its activations have mean length √64 (Appendix C)."""
        bases = {}
        for site, (origin, basis) in self.coordinates.items():
            mean_length = ((self.train.a[site] - origin) @ basis).norm(dim=1).mean()
            bases[site] = basis * math.sqrt(len(basis)) / mean_length
        return bases

    def get_pair(self, split: Split, site: str, attribute: str, n: int | None = None) -> Pair:
        """The edits of a split's prompts, or of its first n."""
        prompts = split.prompts[:n]
        return Pair(
            site,
            attribute,
            a=split.a[site][:n],
            a_target=split.a_target[attribute][site][:n],
            labels=prompts.labels,
            old=prompts.labels[attribute],
            new=prompts.counterfactual(attribute).labels[attribute],
            basis=self.bases[site],
        )


def record_data(
    gpt2: GPT2, prompts: dict[str, Prompts], sections: CrossSections, cache: Path
) -> Data:
    coordinates = {}
    for site in ioi_data.sites_of(sections.values()):
        kind, layer, head, _ = ioi_data.parse_site(site)
        with parallel.single_threaded():  # its rounding enters the SAEs' cache keys
            origin, basis = hooks.coordinates(gpt2.model, kind, layer, head)
        coordinates[site] = origin.cpu(), basis.cpu().contiguous()
    return Data(
        train=record_split(gpt2, "train", prompts["train"], sections, cache, counterfactuals=False),
        selection=record_split(gpt2, "selection", prompts["selection"], sections, cache),
        test=record_split(gpt2, "test", prompts["test"], sections, cache),
        coordinates=coordinates,
    )


def run_patches(
    gpt2: GPT2,
    prompts: Prompts,
    patches: list[Tensors],
    cache: Path,
    logit_difference: bool = False,
) -> Tensor:
    """Under each patch {site: values}, the next token, or IO's logit minus S's: (patch, prompt).

    The empty patch, {}, is a clean pass.
    """
    located = [(prompts.locate(list(patch)), list(patch.values())) for patch in patches]
    name_tokens = torch.stack([prompts.labels["io"], prompts.labels["s"]], dim=1)
    logits_of = name_tokens if logit_difference else None
    output = gpt2.run_patches(prompts.tokens, prompts.positions["END"], located, logits_of, cache)
    return output[..., 0] - output[..., 1] if logit_difference else output


def evaluate_task(gpt2: GPT2, test: Prompts, cache: Path) -> dict[str, float]:
    """Can GPT-2 do the task at all? Appendix A checks that on the last template."""
    prompts = test[test.template == test.template.max()]
    [predicted] = run_patches(gpt2, prompts, [{}], cache)
    [difference] = run_patches(gpt2, prompts, [{}], cache, logit_difference=True)
    return {
        "accuracy": (predicted == prompts.labels["io"]).float().mean().item(),
        "logit_difference": difference.mean().item(),
        "positive": (difference > 0).float().mean().item(),
        "n": len(prompts),
    }


def fit_dictionaries(data: Data) -> dict[str, supervised.Dictionary]:
    """One for each site, in its head's basis."""
    labels = data.train.prompts.labels
    return {site: supervised.fit(a @ data.bases[site], labels) for site, a in data.train.a.items()}


# ---- Section 3.1: training ----

type SAEs = Mapping[tuple[str, str], Any]  # (site, variant) -> an SAE for each sparsity


def train_saes(data: Data, settings: Settings, cache: Path) -> SavedSAEs:
    """`train_sweep` for every variant, at the sites whose SAEs are not in the cache."""
    sweeps = [build_sweep(variant, settings) for variant in settings.variants]
    return training.load_or_train(train_sweep, get_training_data(data), sweeps, cache)


def get_training_data(data: Data) -> dict[str, SiteData]:
    return {site: SiteData(a, *data.coordinates[site]) for site, a in data.train.a.items()}


def get_schedule(variant: str, settings: Settings) -> dict[str, Any]:
    """The variant's own schedule, wherever the settings leave it open."""
    if variant == "topk":  # With less momentum, its edits of Pos vary more from seed to seed.
        steps, learning_rate, betas = 1000, 2e-2, (0.975, 0.99)
    else:  # In so few steps, Adam does better with small betas.
        steps, learning_rate, betas = 600, 3e-2, (0.5, 0.95)
    return {
        "steps": settings.steps or steps,
        "learning_rate": settings.learning_rate or learning_rate,
        "betas": tuple(settings.betas or betas),
    }


def build_sweep(variant: str, settings: Settings) -> Sweep:
    """Every setting that reaches training."""
    schedule = get_schedule(variant, settings)
    options = {
        **schedule,
        "features": settings.features,
        "batch_size": settings.batch_size,
        "warmup": settings.warmup,
        # From zero, fewer of topK's features come alive, so fewer of them share an attribute.
        "b_dec_start": "zero" if variant == "topk" else "mean",
        "resample_at": (0.25, 0.5) if variant in settings.resampled else (),
        "checkpoints": [max(1, round(at * schedule["steps"])) for at in settings.checkpoints],
        "seed": settings.seed + settings.sae_seed,
        "bf16": settings.precision == "bf16",
        "centre": False,  # the paper scales activations, but doesn't centre them
    }
    keep_checkpoints = variant in settings.keep_checkpoints
    return Sweep(variant, settings.sweeps[variant], options, settings.device, keep_checkpoints)


def train_sweep(
    sites: dict[str, SiteData], sweep: Sweep, progress: Callable | None
) -> list[sae.Stack]:
    """For each site, an SAE for each sparsity. The sites train at once, and independently."""
    a, origins, bases = (torch.stack(tensors) for tensors in zip(*sites.values()))
    a = a.to(sweep.device)  # (site, prompt, 64)
    options = {"names": list(sites), "coordinates": (origins, bases), **sweep.options}
    by_sparsity = [
        sae.train(a, sweep.variant, sparsity, progress=progress, **options)
        for sparsity in sweep.sparsities
    ]
    return [sae.Stack(site_saes) for site_saes in zip(*by_sparsity)]


# ---- Section 3.2: editing, and choosing SAEs ----


class Edit(NamedTuple):
    a: Tensor  # the edited activations, ready to patch in
    magnitude: float  # the removed feature's mean fraction of the reconstruction
    exchange: editing.Exchange | None = None


def edit_with_sae(
    trained: Any, pair: Pair, regime: str, stats: editing.FeatureStats | Any = None
) -> Edit:
    """One feature out and one in. Of an SAE, this needs only `encode` and `W_dec`.

    The paper picks the two by distance ("agnostic") or by the F1 scores in `stats` ("aware"). We
    add "blind", which never sees the counterfactual, and "random", a control.
    """
    f, f_target = trained.encode(pair.a), trained.encode(pair.a_target)
    u = trained.W_dec @ pair.basis
    if regime == "agnostic":
        exchange = editing.agnostic(pair.a @ pair.basis, pair.a_target @ pair.basis, f, f_target, u)
    elif regime == "aware":
        exchange = editing.aware(f, f_target, stats, pair.old, pair.new)
    elif regime == "blind":
        exchange = editing.blind(f, stats, pair.old, pair.new)
    elif regime == "random":
        exchange = editing.at_random(f, f_target, seed=zlib.crc32(pair.site.encode()))
    else:
        raise ValueError(f"unknown regime {regime!r}")
    edited = editing.apply(pair.a, exchange, trained.W_dec)
    return Edit(edited, editing.weight(f, exchange, u).nanmean().item(), exchange)


def compute_edit_distance(edit: Edit, pair: Pair) -> float:
    return editing.distance(edit.a @ pair.basis, pair.a_target @ pair.basis).item()


def encode_in_chunks(trained: Any, a: Tensor) -> Tensor:
    """The same as trained.encode(a), with less memory."""
    return torch.cat([trained.encode(chunk) for chunk in a.split(1024)])


def list_edit_targets(sections: CrossSections) -> list[tuple[str, str]]:
    """Each (site, attribute) that some cross-section edits. A site may have both attributes."""
    targets = [(site, section.attribute) for section in sections.values() for site in section.sites]
    return list(dict.fromkeys(targets))


class Trial(NamedTuple):
    """One SAE, measured on the training prompts and evaluated on the selection prompts."""

    site: str
    attribute: str
    variant: str
    sparsity: float
    row: int  # in its stack
    measures: dict[str, float]  # from `sae.measure`
    distance: dict[str, float]  # by regime
    magnitude: dict[str, float]  # by regime

    def get_sae(self, saes: SAEs) -> Any:
        return saes[self.site, self.variant][self.row]


def evaluate_saes(
    saes: SAEs, data: Data, sections: CrossSections, regimes: Sequence[str]
) -> list[Trial]:
    def evaluate_stack(job: tuple[str, str, str]) -> list[Trial]:
        site, attribute, variant = job
        a_train, labels = data.train.a[site], data.train.prompts.labels[attribute]
        pair = data.get_pair(data.selection, site, attribute)
        trials = []
        for row, trained in enumerate(saes[site, variant]):
            f_train = encode_in_chunks(trained, a_train)
            measures = sae.measure(trained, a_train, f_train, pair.basis)
            stats = editing.interpret(f_train, labels)
            edits = {regime: edit_with_sae(trained, pair, regime, stats) for regime in regimes}
            trial = Trial(
                site,
                attribute,
                variant,
                trained.sparsity,
                row,
                measures={name: value.item() for name, value in measures.items()},
                distance={regime: compute_edit_distance(edits[regime], pair) for regime in regimes},
                magnitude={regime: edits[regime].magnitude for regime in regimes},
            )
            trials.append(trial)
        progress(1)
        return trials

    variants = list(dict.fromkeys(variant for _, variant in saes))
    jobs = [(*target, variant) for target in list_edit_targets(sections) for variant in variants]
    with progress_bar("select", len(jobs)) as progress:
        return [trial for trials in parallel_map(evaluate_stack, jobs) for trial in trials]


type Choices = dict[tuple[str, str], Trial]  # (site, attribute) -> the SAE to edit it with
type Chosen = dict[tuple[str, str], Choices]  # (variant, regime) -> its choices


def choose_saes(trials: list[Trial], magnitude_penalty: float = 0.0) -> Chosen:
    """At each site, the SAE whose edits end nearest to the counterfactual activation."""
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.variant, trial.site, trial.attribute].append(trial)

    chosen: Chosen = defaultdict(dict)
    for regime in trials[0].distance:
        for (variant, site, attribute), candidates in groups.items():
            if variant == "topk":  # The paper doesn't choose k: it always takes the smallest.
                candidates = [min(candidates, key=lambda trial: trial.sparsity)]
            distances = torch.tensor([trial.distance[regime] for trial in candidates])
            magnitudes = torch.tensor([trial.magnitude[regime] for trial in candidates])
            best_index = editing.choose(distances, magnitudes, magnitude_penalty)
            chosen[variant, regime][site, attribute] = candidates[best_index]
    return dict(chosen)


# ---- Section 4.1, Figure 1: steering ----

type Method = Callable[[Pair], Edit]  # anything of this form can be scored beside the others
type Methods = dict[tuple[str, str], Method]  # by name and regime


def skip_edit(pair: Pair) -> Edit:
    return Edit(pair.a, magnitude=0.0)


def make_supervised_method(dictionaries: dict[str, supervised.Dictionary]) -> Method:
    def edit(pair: Pair) -> Edit:
        dictionary = dictionaries[pair.site]
        edited = dictionary.edit(pair.a @ pair.basis, pair.attribute, pair.old, pair.new)
        magnitude = dictionary.weight(pair.attribute, pair.labels).mean().item()
        return Edit(edited @ pair.basis.inverse(), magnitude)

    return edit


def make_sae_method(saes: SAEs, choices: Choices, data: Data, regime: str) -> Method:
    def edit(pair: Pair) -> Edit:
        trained = choices[pair.site, pair.attribute].get_sae(saes)
        needs_stats = regime in ("aware", "blind")
        stats = compute_feature_stats(trained, data, pair) if needs_stats else None
        return edit_with_sae(trained, pair, regime, stats)

    return edit


def compute_feature_stats(trained: Any, data: Data, pair: Pair) -> editing.FeatureStats:
    """How well each feature detects each value of the pair's attribute, on training prompts."""
    f_train = encode_in_chunks(trained, data.train.a[pair.site])
    return editing.interpret(f_train, data.train.prompts.labels[pair.attribute])


class Outcome(NamedTuple):
    """What one method did to the test prompts, editing one cross-section."""

    cross_section: str
    attribute: str
    method: str
    regime: str
    predicted: Tensor  # (prompt,) the next token after the edit
    truth: Tensor  # the next token with the counterfactual's activations patched in
    magnitude: float  # the mean over the sites
    exchanges: dict[str, editing.Exchange | None]  # by site; None unless an SAE made the edit

    def compute_accuracy(self) -> tuple[float, float, float]:
        """With the ends of its 95% interval."""
        return editing.accuracy(self.predicted, self.truth)


def steer(
    gpt2: GPT2, data: Data, methods: Methods, sections: CrossSections, cache: Path
) -> list[Outcome]:
    """Edit each cross-section with each method, patch the edits in, and read GPT-2's answers."""

    def apply_methods(target: tuple[str, str]) -> dict[tuple[str, str], Edit]:
        pair = data.get_pair(data.test, *target)
        return {label: method(pair) for label, method in methods.items()}

    targets = list_edit_targets(sections)
    edits = dict(zip(targets, parallel_map(apply_methods, targets)))

    patches: dict[tuple[str, Any], Tensors] = {}
    for name, (attribute, sites) in sections.items():
        patches[name, "truth"] = {site: data.test.a_target[attribute][site] for site in sites}
        for label in methods:
            edited = {site: edits[site, attribute][label].a for site in sites}
            # Patching in what is there already would only take time.
            patches[name, label] = {s: a for s, a in edited.items() if not a.equal(data.test.a[s])}
    outputs = run_patches(gpt2, data.test.prompts, list(patches.values()), cache)
    predicted = dict(zip(patches, outputs))

    outcomes = []
    for name, (attribute, sites) in sections.items():
        for label in methods:
            magnitudes = torch.tensor([edits[site, attribute][label].magnitude for site in sites])
            tokens, truth = predicted[name, label], predicted[name, "truth"]
            magnitude = magnitudes.float().nanmean().item()
            exchanges = {site: edits[site, attribute][label].exchange for site in sites}
            outcomes.append(Outcome(name, attribute, *label, tokens, truth, magnitude, exchanges))
    return outcomes


# ---- Section 4.2, Figure 2: what predicts an SAE's edits? ----

MIN_EFFECT = 0.05  # a site that moves the logit difference by less has nothing to recover


class Checkpoint(NamedTuple):
    """A gated SAE at one step of its training, on the first test prompts."""

    site: str
    step: int
    setting: float  # λ
    l0: float
    distance: float  # left by its agnostic edits
    effect: float  # the logit difference that is lost when the site holds only its mean
    recovered: float  # the fraction of that effect which the SAE's reconstruction brings back
    attribute: str


def score_checkpoints(
    gpt2: GPT2, saes: SAEs, data: Data, settings: Settings, cache: Path
) -> list[Checkpoint]:
    """Each gated checkpoint's edit distance, L0 and logit difference recovered.

    In logit differences, recovered = (reconstruction - ablated) / (clean - ablated), where a site
    is ablated by patching in its mean. A perfect reconstruction recovers 1.
    """
    prompts = data.test.prompts[: settings.figure2_prompts]
    means = [{site: a.mean(0).expand(len(prompts), -1)} for site, a in data.train.a.items()]
    differences = run_patches(gpt2, prompts, [{}, *means], cache, logit_difference=True)
    clean = differences[0].mean()
    ablated = dict(zip(data.train.a, differences[1:].mean(1)))
    last_step = get_schedule("gated", settings)["steps"]

    def score_site(target: tuple[str, str]) -> list[tuple[Checkpoint, Tensor]]:
        pair = data.get_pair(data.test, *target, n=len(prompts))
        effect = (clean - ablated[pair.site]).item()
        scored = []
        for final in saes[pair.site, "gated"]:
            for step, trained in {**final.checkpoints, last_step: final}.items():
                f = trained.encode(pair.a)
                checkpoint = Checkpoint(
                    pair.site,
                    step,
                    final.sparsity,
                    l0=(f > 0).sum().item() / len(f),
                    distance=compute_edit_distance(edit_with_sae(trained, pair, "agnostic"), pair),
                    effect=effect,
                    recovered=math.nan,
                    attribute=pair.attribute,
                )
                scored.append((checkpoint, trained.decode(f)))
        return sorted(scored, key=lambda entry: entry[0].step)

    with parallel.single_threaded():  # on such small tensors, workers would wait for the GIL
        by_site = [score_site(target) for target in list_edit_targets(settings.cross_sections)]
    scored = [entry for entries in by_site for entry in entries]
    checkpoints = [checkpoint for checkpoint, _ in scored]
    patches = {
        i: {checkpoint.site: reconstruction}
        for i, (checkpoint, reconstruction) in enumerate(scored)
        if abs(checkpoint.effect) >= MIN_EFFECT
    }
    if patches:
        differences = run_patches(gpt2, prompts, [*patches.values()], cache, logit_difference=True)
        for i, difference in zip(patches, differences.mean(1)):
            recovered = (difference - ablated[checkpoints[i].site]) / checkpoints[i].effect
            checkpoints[i] = checkpoints[i]._replace(recovered=recovered.item())
    return checkpoints


def compute_correlations(checkpoints: tables.Rows) -> dict[str, list[float]]:
    """At each site, how well L0 and the logit difference recovered rank its SAEs' edits.

    Lower is better for the distance, L0 and |1 - recovered|, so agreement is a positive value.
    """
    by_target = defaultdict(list)
    for row in checkpoints:
        by_target[row["site"], row.get("attribute")].append(row)
    correlations: dict[str, list[float]] = {"l0": [], "recovered": []}
    for rows in by_target.values():
        distance, l0, recovered = (
            torch.tensor([row[column] for row in rows])
            for column in ("distance", "l0", "recovered")
        )
        correlations["l0"].append(editing.spearman(distance, l0))
        if abs(rows[0]["effect"]) >= MIN_EFFECT:
            correlations["recovered"].append(editing.spearman(distance, (1 - recovered).abs()))
    return {name: [r for r in rs if not math.isnan(r)] for name, rs in correlations.items()}


# ---- Section 4.2, Figure 3: are an SAE's features the supervised ones? ----


def compute_cosines(
    saes: SAEs, trial: Trial, data: Data, dictionaries: dict[str, supervised.Dictionary]
) -> dict[str, float]:
    """The mean cosine of the SAE's directions with their nearest supervised vector, and chance."""
    vectors = dictionaries[trial.site].vectors[trial.attribute]
    u = trial.get_sae(saes).W_dec @ data.bases[trial.site]
    random_u = torch.randn(u.shape, generator=torch.Generator().manual_seed(0))
    return {
        "cosine": editing.mean_max_cosine(u, vectors).item(),
        "chance": editing.mean_max_cosine(random_u, vectors).item(),
    }


# ==== The paper ends here. The rest saves a run, and opens one. ====


def run(
    settings: Settings, out: str | Path | None = None, cache: str | Path = cli.DEFAULT_CACHE
) -> Run:
    """Run the experiment, and write its tables, SAEs, figures and report to the directory `out`."""
    settings, cache = validation.resolve_settings(settings), Path(cache)
    out = None if out is None else Path(out)
    gpt2 = GPT2(settings)
    run_directory.prepare_run(out, settings, gpt2, cache)
    results = reproduce(settings, gpt2, cache)
    saved = Run(run_directory.save_results(out, settings, results), settings, cache)
    if parallel.get_rank() == 0:
        report.write_report(saved.out, saved.read_correlations())
    return saved


@dataclass(frozen=True)
class Run:
    """A complete run, in the directory `out`."""

    out: Path
    settings: Settings
    cache: Path

    @classmethod
    def open(cls, out: str | Path, cache: str | Path = cli.DEFAULT_CACHE) -> Run:
        stored = run_directory.read_settings(Path(out), [each.name for each in fields(Settings)])
        return cls(Path(out), validation.resolve_stored_settings(Settings(**stored)), Path(cache))

    @cached_property
    def gpt2(self) -> GPT2:
        return GPT2(self.settings)

    @cached_property
    def data(self) -> Data:
        """The run's prompts, and the current code's activations on them."""
        stored_tokens = files.load_tensors(self.out / "edit.safetensors")["tokens"]
        prompts = draw_prompts(self.gpt2.tokenizer, self.settings)
        if not prompts["test"].tokens.equal(stored_tokens):
            raise UsageError(f"{self.out} was made with other prompts than the current code draws")
        return record_data(self.gpt2, prompts, self.settings.cross_sections, self.cache)

    def saes(self, variants: Sequence[str] | None = None) -> SavedSAEs:
        """The saved SAEs of `variants`, by default of all."""
        sites = ioi_data.sites_of(self.settings.cross_sections.values())
        return run_directory.open_saes(self.out, sites, variants or self.settings.variants)

    def read_correlations(self) -> dict[str, list[float]] | None:
        path = self.out / "checkpoints.csv"  # only a run with gated SAEs has one
        return compute_correlations(tables.read_rows(path)) if path.exists() else None

    def figures(self) -> dict[str, Any]:
        """The figures by name. In a notebook, each displays itself."""
        return figures.draw_figures(self.out, self.read_correlations())


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse_flags(argv)
    with command_context():
        settings = cli.build_settings(flags, PRESETS)
        parallel.init_distributed(settings.device)
        run(settings, flags.out, flags.cache)


if __name__ == "__main__":
    main()
