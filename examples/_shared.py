"""What the examples have in common: opening a complete run, and formatting scores."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import _project  # noqa: F401
import torch

import editing
import run_all
import sae
import supervised
from ioi_data import CROSS_SECTIONS, NAMES
from run_all import Outcome, Run
from support import cli, files, run_directory, tables, training, validation
from support.errors import UsageError

STEERABLE = [name for name in CROSS_SECTIONS if name != "nm_qk"]  # there, no edit scores best
# Settings that select a part of the default experiment, or say where it ran
SCOPE_SETTINGS = ("variants", "cross_sections", "model", "device", "precision")
RUN_HELP = "default: a run of this code's default preset"
# For SAEs that train in seconds, on a user's names and on these
SMALL_NAMES = NAMES[::17]
SMALL_SETTINGS = run_all.Settings(
    train_prompts=512, selection_prompts=40, test_prompts=1, features=128, steps=300,
    checkpoints=(0.02, 0.15, 1.0), keep_checkpoints=(),
)  # fmt: skip
type Label = tuple[str, str]  # a method's name and regime


# ---- Finding a run ----


def build_parser(description: str | None, run_help: str = RUN_HELP) -> argparse.ArgumentParser:
    """A parser with the flags that `find_run` reads."""
    parser = cli.Parser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--run", type=Path, metavar="DIR", help=run_help)
    add("--cache", type=Path, metavar="DIR", default=cli.DEFAULT_CACHE, help="as in run_all.py")
    return parser


def build_sae_parser(description: str | None, run_help: str = RUN_HELP) -> argparse.ArgumentParser:
    """Also with the flags that `build_small_settings` reads."""
    parser = build_parser(description, run_help)
    parser.add_argument("--variant", type=str.lower, choices=sae.VARIANTS, default="gated")
    parser.add_argument("--model", default=run_all.Settings.model, help="as in run_all.py")
    return parser


def build_small_settings(args: argparse.Namespace, cross_sections: Any) -> run_all.Settings:
    changes = {"model": args.model, "variants": [args.variant], "cross_sections": cross_sections}
    return validation.resolve_settings(replace(SMALL_SETTINGS, **changes))


def find_run(
    args: argparse.Namespace, cross_sections: Sequence[str] = (), variants: Sequence[str] = ()
) -> Run:
    """The run that --run names, or else a run of the default preset by the current code.

    It has all `variants`, and is restricted to `cross_sections`, of which a named run needs one.
    """
    command = "python run_all.py"
    if variants:
        command += " --variants " + " ".join(variants)
    if cross_sections:
        command += " --cross-sections " + " ".join(cross_sections)

    if args.run:
        run = open_named_run(args, cross_sections, variants, command)
        changes = ", ".join(list_changed_settings(run)) or "none"
        warning = " (smoke: NOT A RESULT)" if run.settings.preset == "smoke" else ""
        print(f"Using {run.out}{warning}. Settings that differ from the default: {changes}")
        return run

    reports = run_directory.RUNS_DIRECTORY.glob("*/report.md")
    for report in sorted(reports, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            run = Run.open(report.parent, args.cache)
            if has_parts(run, cross_sections, variants) and not list_changed_settings(run):
                run = restrict_run(run, cross_sections)
                if has_current_saes(run):
                    print(f"Using {run.out}, which has the default settings and the current code")
                    return run
        except UsageError as error:
            print(f"Skipping {report.parent}: {error}")
    raise UsageError(
        "no complete run in runs/ has the default settings, SAEs from the current code, and the "
        f"parts that this script needs. Pass --run DIR, or make one: {command}"
    )


def open_named_run(
    args: argparse.Namespace, cross_sections: Sequence[str], variants: Sequence[str], command: str
) -> Run:
    if not (args.run / "edits.csv").exists():
        raise UsageError(f"{args.run} is not a complete run. To make one: {command}")
    run = Run.open(args.run, args.cache)
    available = [name for name in cross_sections if name in run.settings.cross_sections]
    if not has_parts(run, available or cross_sections, variants):
        raise UsageError(
            f"{run.out} has only variants={list(run.settings.variants)} and cross_sections="
            f"{list(run.settings.cross_sections)}. To make a run for this script: {command}"
        )
    return restrict_run(run, available)


def has_parts(run: Run, cross_sections: Sequence[str], variants: Sequence[str]) -> bool:
    has_sections = set(cross_sections) <= set(run.settings.cross_sections)
    return has_sections and set(variants) <= set(run.settings.variants)


def restrict_run(run: Run, cross_sections: Sequence[str]) -> Run:
    """An empty `cross_sections` keeps them all."""
    available = run.settings.cross_sections
    sections = {name: available[name] for name in cross_sections or available}
    return replace(run, settings=replace(run.settings, cross_sections=sections))


def list_changed_settings(run: Run) -> list[str]:
    """Each setting that differs from the default preset's, as "name=value"."""
    default = run_all.PRESETS["default"]
    variants = [name for name in run.settings.variants if name in sae.VARIANTS]
    sweeps = {name: validation.resolve_sweep(default, name) for name in variants}
    expected = run_directory.serialize_settings(replace(default, sweeps=sweeps))
    actual = run_directory.serialize_settings(run.settings)
    changed = [name for name in actual if actual[name] != expected[name]]
    changes = [f"{name}={actual[name]}" for name in changed if name not in SCOPE_SETTINGS]
    for name, section in run.settings.cross_sections.items():
        if section != CROSS_SECTIONS.get(name):
            changes.append(f"cross-section {name}")
    return changes


def has_current_saes(run: Run) -> bool:
    """Whether the current code would train the run's SAEs, by their cache keys."""
    if run_directory.read_config(run.out)["format"] != run_directory.FORMAT:
        return False
    sweeps = [run_all.build_sweep(variant, run.settings) for variant in run.settings.variants]
    keys = training.compute_keys(run_all.train_sweep, run_all.get_training_data(run.data), sweeps)
    return all(
        files.read_metadata(run_directory.get_sae_path(run.out, *label)).get("cache_key") == key
        for label, key in keys.items()
    )


def open_saes(run: Run, variants: Sequence[str] | None = None) -> run_all.SAEs:
    """The run's SAEs, if the current code computes with them what the run recorded.

    One site is checked. The tolerance allows for activations from another device or precision.
    """
    saes = run.saes(variants)
    site, a = next(iter(run.data.train.a.items()))
    for row in tables.read_rows(run.out / "saes.csv"):
        if row["site"] != site or (site, row["variant"]) not in saes.paths:
            continue
        for trained in saes[site, row["variant"]]:
            if not math.isclose(trained.sparsity, row["setting"], abs_tol=1e-5):
                continue
            measures = sae.measure(trained, a, basis=run.data.bases[site])
            for name in ("l0", "error"):
                if not math.isclose(measures[name], row[name], rel_tol=0.05, abs_tol=0.02):
                    raise UsageError(
                        f"{run.out} was made by other code: its {row['variant']} SAE at {site} had "
                        f"{name}={row[name]:.3g}, and now has {measures[name]:.3g}. Make a new run "
                        "with python run_all.py"
                    )
    return saes


# ---- Scoring ----


@dataclass
class Study:
    """Some SAEs, taken through run_all's stages on demand.

    Nothing here reports a score that a run saved, so every number comes from the current code.
    """

    gpt2: run_all.GPT2
    settings: run_all.Settings
    cache: Path
    data: run_all.Data
    saes: run_all.SAEs

    @classmethod
    def from_run(cls, run: Run, variants: Sequence[str] | None = None) -> Study:
        """A run's data and saved SAEs."""
        saes = open_saes(run, variants)
        return cls(run.gpt2, run.settings, run.cache, run.data, saes)

    @classmethod
    def train(
        cls, gpt2: run_all.GPT2, settings: run_all.Settings, cache: Path, data: run_all.Data
    ) -> Study:
        """SAEs that are trained on `data`."""
        return cls(gpt2, settings, cache, data, run_all.train_saes(data, settings, cache))

    @classmethod
    def train_on_names(
        cls, gpt2: run_all.GPT2, settings: run_all.Settings, cache: Path, names: Sequence[str]
    ) -> Study:
        """SAEs for prompts with `names` and SMALL_NAMES. The order of `names` has no effect."""
        try:
            prompts = run_all.draw_prompts(
                gpt2.tokenizer, settings, names=sorted({*names, *SMALL_NAMES})
            )
        except ValueError as error:  # a name is a word of the templates
            raise UsageError(error) from error
        data = run_all.record_data(gpt2, prompts, settings.cross_sections, cache)
        return cls.train(gpt2, settings, cache, data)

    @property
    def sections(self) -> run_all.CrossSections:
        return self.settings.cross_sections

    @cached_property
    def dictionaries(self) -> dict[str, supervised.Dictionary]:
        return run_all.fit_dictionaries(self.data)

    @cached_property
    def trials(self) -> list[run_all.Trial]:
        regimes = list(self.settings.regimes)
        if "aware" not in regimes:  # which the examples rely on
            regimes.append("aware")
        return run_all.evaluate_saes(self.saes, self.data, self.sections, regimes)

    @cached_property
    def chosen(self) -> run_all.Chosen:
        return run_all.choose_saes(self.trials, self.settings.magnitude_penalty)

    def get_chosen_sae(self, label: Label, pair: run_all.Pair) -> Any:
        return self.chosen[label][pair.site, pair.attribute].get_sae(self.saes)

    def build_methods(self) -> run_all.Methods:
        """No edit, the supervised edit, and each variant in each regime."""
        methods: run_all.Methods = {
            ("no_edit", "any"): run_all.skip_edit,
            ("supervised", "any"): run_all.make_supervised_method(self.dictionaries),
        }
        for label, choices in self.chosen.items():
            _, regime = label
            methods[label] = run_all.make_sae_method(self.saes, choices, self.data, regime)
        return methods

    def steer(self, methods: run_all.Methods) -> dict[Label, list[Outcome]]:
        """Each method's outcomes, one for each cross-section."""
        outcomes = run_all.steer(self.gpt2, self.data, methods, self.sections, self.cache)
        return {
            label: [outcome for outcome in outcomes if (outcome.method, outcome.regime) == label]
            for label in methods
        }


type Estimate = tuple[float, float, float]  # with the ends of its 95% interval


def format_value(tokenizer: Any, attribute: str, value: int) -> str:
    """A label of `Prompts.labels` as text: "IO = Mary", "S = John" or "Pos = ABB"."""
    if attribute == "pos":
        return "Pos = BAB" if value else "Pos = ABB"
    return f"{attribute.upper()} ={tokenizer.decode(value)}"


def format_interval(estimate: Estimate, signed: bool = False) -> str:
    value, low, high = (f"{x:+.3f}" if signed else f"{x:.3f}" for x in estimate)
    return f"{value} [{low}, {high}]"


def score_prompts(outcomes: Sequence[Outcome]) -> torch.Tensor:
    """For each prompt, the fraction of the cross-sections where the edit was accurate."""
    return torch.stack([outcome.predicted == outcome.truth for outcome in outcomes]).float().mean(0)


def compute_mean_accuracy(outcomes: Sequence[Outcome]) -> Estimate:
    return editing.mean_with_interval(score_prompts(outcomes))


def compute_advantage(outcomes: Sequence[Outcome], baseline: Sequence[Outcome]) -> Estimate:
    """Mean accuracy minus a baseline's, paired by prompt."""
    differences = score_prompts(outcomes) - score_prompts(baseline)
    return editing.mean_with_interval(differences, bounds=(-1, 1))
