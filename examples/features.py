"""See what one site's SAE has learned: an overview of its features, or the page of one.

    python examples/features.py                    # a name mover's output, with a feature per name
    python examples/features.py --site z7.9@END    # an S-inhibition head's, with Pos features
    python examples/features.py --site z9.9@END --feature 3
    python examples/features.py --names Mary John Alice    # needs no run: steer.py's small SAEs

The SAE is the one that aware edits use at that site.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import _feature_page
import _project  # noqa: F401
import matplotlib
import torch
from _sentences import normalize_name, validate_single_tokens
from _shared import Study, build_sae_parser, build_small_settings, find_run, format_value
from torch import Tensor

import editing
import ioi_data
import run_all
import sae
from support import figures, files, report, run_directory
from support.errors import UsageError, command_context

# ---- Opening the SAE ----


def find_site(argument: str, sections: run_all.CrossSections) -> tuple[str, ioi_data.CrossSection]:
    """The smallest cross-section that has the site, reduced to it. "Z9.9" matches "z9.9@END"."""
    argument, sites = argument.strip().lower(), ioi_data.sites_of(sections.values())
    matches = [site for site in sites if argument in (site.lower(), site.split("@")[0])]
    if len(matches) != 1:
        raise UsageError(f"--site must be one of {', '.join(matches or sites)}")
    containing = [name for name, section in sections.items() if matches[0] in section.sites]
    name = min(containing, key=lambda name: len(sections[name].sites))
    return name, sections[name]._replace(sites=matches)


def open_study(args: argparse.Namespace) -> tuple[Study, Path]:
    """A study of --site alone, and the default directory for its figures."""
    if args.names:
        name, section = find_site(args.site, ioi_data.CROSS_SECTIONS)
        settings = build_small_settings(args, {name: section})
        validate_feature(args.feature, settings)
        gpt2 = run_all.GPT2(settings)
        validate_single_tokens(gpt2.tokenizer, args.names)
        directory = run_directory.RUNS_DIRECTORY / "-".join(["small", *sorted(set(args.names))])
        return Study.train_on_names(gpt2, settings, args.cache, args.names), directory

    required_sections = [] if args.run else [find_site(args.site, ioi_data.CROSS_SECTIONS)[0]]
    run = find_run(args, required_sections, [args.variant])
    name, section = find_site(args.site, run.settings.cross_sections)
    validate_feature(args.feature, run.settings)
    run = replace(run, settings=replace(run.settings, cross_sections={name: section}))
    return Study.from_run(run, [args.variant]), run.out


def validate_feature(feature: int | None, settings: run_all.Settings) -> None:
    if feature is not None and not 0 <= feature < settings.features:
        raise UsageError(f"--feature must be from 0 to {settings.features - 1}, not {feature}")


# ---- The overview ----


def build_value_masks(study: Study, first_names: list[str]) -> dict[str, Tensor]:
    """For a few names and both positions, which training prompts have that value."""
    labels, tokenizer = study.data.train.prompts.labels, study.gpt2.tokenizer
    known = sorted(labels["io"].unique().tolist(), key=tokenizer.decode)
    tokens = [token for token in ioi_data.word_tokens(tokenizer, first_names) if token in known]
    tokens += known[:: max(1, len(known) // 8)]
    values = [("io", token) for token in tokens] + [("pos", 0), ("pos", 1)]
    return {format_value(tokenizer, name, value): labels[name] == value for name, value in values}


def find_best_feature(f: Tensor, has_value: Tensor) -> tuple[int, float]:
    """The feature that best detects a value, and its F1 score."""
    stats = editing.interpret(f, has_value.long(), values=torch.tensor([0, 1]))
    f1, feature = stats.f1[1].max(0)
    return int(feature), float(f1)


def draw_activity(ax: Any, f: Tensor, values: dict[str, Tensor], best: list) -> None:
    active = f[:, [feature for feature, _ in best]] > 0  # (prompt, feature)
    fractions = torch.stack([active[rows].float().mean(0) for rows in values.values()], dim=1)
    image = ax.imshow(fractions.numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.set_xticks(range(len(values)), list(values), rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(values)), [f"#{feature} (F1 {f1:.2f})" for feature, f1 in best])
    ax.set_ylabel("the best feature for each column")
    ax.figure.colorbar(image, label="fraction of training prompts where it is active")


def draw_training(axes: dict[str, Any], study: Any, choice: run_all.Trial) -> None:
    curves = files.load_tensors(study.saes.paths[choice.site, choice.variant])
    titles = {"l0": "active features (L0)", "error": "fraction of variance lost"}
    for row, sparsity in enumerate(study.settings.sweeps[choice.variant]):
        label = f"{sae.VARIANTS[choice.variant].symbol} = {sparsity:g}"
        for name, title in titles.items():
            axes[name].loglog(
                curves["curve_step"],
                curves[f"curve_{name}"][:, row],
                label=label + " (shown)" if row == choice.row else label,
                color=figures.COLOURS.get(choice.variant, "black"),
                alpha=1 if row == choice.row else 0.4,
                marker="os^D"[row % 4],
                ms=5,
            )
            axes[name].set_ylabel(title)
            axes[name].tick_params(which="minor", labelleft=False)
    axes["error"].set_xlabel("training step")
    axes["l0"].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def show_overview(
    study: Study, choice: run_all.Trial, f: Tensor, first_names: list[str]
) -> figures.Figure:
    """Print each value's best feature, and return the figure."""
    values = build_value_masks(study, first_names)
    best = [find_best_feature(f, has_value) for has_value in values.values()]
    rows = [[value, f"#{feature}", f"{f1:.2f}"] for value, (feature, f1) in zip(values, best)]
    print(report.format_table(["value", "its best feature", "F1"], rows))
    print(f"To see one of them, add --feature {best[0][0]}")

    figure = figures.Figure((11, 5.8), layout="constrained")
    axes = figure.subplot_mosaic([["active", "l0"], ["active", "error"]], width_ratios=[1.6, 1])
    axes["active"].set_title(f"{choice.variant} SAE at {choice.site}")
    draw_activity(axes["active"], f, values, best)
    draw_training(axes, study, choice)
    return figure


# ---- One feature ----


def show_feature(
    study: Study, choice: run_all.Trial, f: Tensor, feature: int
) -> figures.Figure | None:
    """Print the feature's page, and return its figure. A dead feature has none."""
    sparsity = f"{sae.VARIANTS[choice.variant].symbol} = {choice.sparsity:g}"
    title = f"Feature {feature} of the {choice.variant} SAE ({sparsity}) at {choice.site}"
    live_features = torch.where((f > 0).any(0))[0].tolist()
    if feature not in live_features:
        nearest = sorted(live_features, key=lambda index: abs(index - feature))[:5]
        print(f"{title} is dead: no training prompt activates it.")
        print(f"{len(live_features)} of {f.shape[1]} features are live, such as {sorted(nearest)}.")
        return None
    prompts, direction = study.data.train.prompts, choice.get_sae(study.saes).W_dec[feature]
    page = _feature_page.build_page(
        study.gpt2, prompts, choice.site, title, f[:, feature], direction
    )
    print(_feature_page.format_page(page))
    return _feature_page.draw_page(page)


def parse_flags() -> argparse.Namespace:
    parser = build_sae_parser(__doc__)
    add = parser.add_argument
    add("--site", default="z9.9@END", help="default: %(default)s")
    add("--feature", type=int, metavar="N", help="show this feature instead of the overview")
    names_help = "instead of a run's SAEs, the small ones that steer.py trains on these names"
    add("--names", nargs="+", type=normalize_name, metavar="NAME", help=names_help)
    add("--out", type=Path, metavar="PNG", help="default: in the run's directory")
    args = parser.parse_args()
    if args.names and args.run:
        parser.error("--names and --run select different SAEs: pass only one")
    return args


@matplotlib.rc_context(figures.STYLE)
def main() -> None:
    args = parse_flags()
    study, directory = open_study(args)
    [choice] = study.chosen[args.variant, "aware"].values()
    f = run_all.encode_in_chunks(choice.get_sae(study.saes), study.data.train.a[choice.site])

    figure: figures.Figure | None
    if args.feature is None:
        figure = show_overview(study, choice, f, [*dict.fromkeys(args.names or ["Mary", "John"])])
        filename = f"features_{args.variant}_{choice.site}.png"
    else:
        figure = show_feature(study, choice, f, args.feature)
        filename = f"feature_{args.variant}_{choice.site}_{args.feature}.png"
    if figure:
        out = args.out or directory / filename
        run_directory.write_outputs(out.parent, {out.name: figures.render_png(figure)})
        print(f"Wrote {out}")


if __name__ == "__main__":
    with command_context():
        main()
