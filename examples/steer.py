"""Steer GPT-2 on a sentence of your own, by exchanging one SAE feature at each head.

    python examples/steer.py "Then, Mary and John went to the park. John gave a book to" --io Alice
    python examples/steer.py "Then, Tom and James went to the park. James gave a book to" --flip

--io edits the name movers' outputs, so that the model answers with another name. --flip edits Pos
in the S-inhibition heads' outputs, so that it looks for the answer at the wrong position.

Without --run, this trains small SAEs on prompts with your names in them, and caches them.
"""

import argparse
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import _project  # noqa: F401
from _sentences import Sentence, normalize_name, parse_sentence, validate_single_tokens
from _shared import Study, build_sae_parser, build_small_settings, find_run, format_value
from torch import Tensor

import editing
import hooks
import run_all
from ioi_data import NAMES, Prompts
from support import report
from support.errors import UsageError, command_context


class SiteEdit(NamedTuple):
    pair: run_all.Pair
    stats: editing.FeatureStats
    by_sae: run_all.Edit
    by_dictionary: Tensor  # the activation after the supervised edit

    def list_features(self) -> list[tuple[int | None, Tensor]]:
        """The removed and the added feature, or None, each with the value that it should detect."""
        assert self.by_sae.exchange
        removed, alpha, added, beta = self.by_sae.exchange
        return [
            (int(removed) if alpha > 0 else None, self.pair.old),
            (int(added) if beta > 0 else None, self.pair.new),
        ]


def edit_sites(study: Study, variant: str, prompt: Prompts, target: Prompts) -> list[SiteEdit]:
    """At each site, the aware SAE edit and the supervised edit from `prompt` towards `target`."""
    [(attribute, sites)] = study.sections.values()
    clean = hooks.capture(study.gpt2.model, prompt.tokens, prompt.locate(sites))
    truth = hooks.capture(study.gpt2.model, target.tokens, target.locate(sites))
    old, new = prompt.labels[attribute], target.labels[attribute]
    edits = []
    for site, a, a_target in zip(sites, clean, truth):
        basis = study.data.bases[site]
        pair = run_all.Pair(site, attribute, a, a_target, prompt.labels, old, new, basis)
        trained = study.get_chosen_sae((variant, "aware"), pair)
        stats = run_all.compute_feature_stats(trained, study.data, pair)
        by_sae = run_all.edit_with_sae(trained, pair, "aware", stats)
        edited = study.dictionaries[site].edit(a @ basis, attribute, old, new)
        edits.append(SiteEdit(pair, stats, by_sae, edited @ basis.inverse()))
    return edits


def print_predictions(study: Study, variant: str, prompt: Prompts, edits: list[SiteEdit]) -> None:
    """GPT-2's four likeliest next tokens under each patch."""
    model, tokenizer = study.gpt2.loaded
    sites = prompt.locate([edit.pair.site for edit in edits])
    patches = {
        "clean": [edit.pair.a for edit in edits],
        f"{variant} SAE edit": [edit.by_sae.a for edit in edits],
        "supervised edit": [edit.by_dictionary for edit in edits],
        "ground-truth patch": [edit.pair.a_target for edit in edits],
    }
    rows, answers = [], {}
    for label, values in patches.items():
        with hooks.patching(model, sites, values):
            logits = model(prompt.tokens.to(model.device), logits_to_keep=1).logits[0, -1]
        top = logits.softmax(0).topk(4)
        words = [tokenizer.decode(token) for token in top.indices]
        rows.append([label, *(f"{word!r} {p:.0%}" for word, p in zip(words, top.values.tolist()))])
        answers[label] = words[0]
    print(report.format_table(["next token", "1", "2", "3", "4"], rows))
    print("The ground truth patches in these heads' outputs on the counterfactual: a perfect edit.")
    io = tokenizer.decode(prompt.labels["io"])
    if answers["clean"] != io:
        print(f"GPT-2's clean answer is not {io!r}, so compare probabilities, not ranks.")
    elif answers["ground-truth patch"] == answers["clean"]:
        print(
            f"Here even the ground truth leaves the answer at {answers['clean']!r}, "
            "so no edit of these heads should change it. Try another sentence."
        )


def print_exchanges(study: Study, edits: list[SiteEdit]) -> None:
    def describe_feature(stats: editing.FeatureStats, feature: int | None, value: Tensor) -> str:
        if feature is None:
            return "none active"
        return f"#{feature:<4} F1 {stats.f1[stats.get_rows(value), feature].item():.2f}"

    rows = [
        [edit.pair.site, *(describe_feature(edit.stats, *each) for each in edit.list_features())]
        for edit in edits
    ]
    pair = edits[0].pair
    old = format_value(study.gpt2.tokenizer, pair.attribute, int(pair.old))
    new = format_value(study.gpt2.tokenizer, pair.attribute, int(pair.new))
    print("\n" + report.format_table(["site", f"feature out ({old})", f"feature in ({new})"], rows))
    print("F1 is how well the feature detects that, from 0 to 1.")


def print_feature_commands(study: Study, edits: list[SiteEdit], sae_flags: list[str]) -> None:
    """The features.py commands for the site whose edit changes the residual stream most."""

    def compute_edit_norm(edit: SiteEdit) -> float:
        _, basis = study.data.coordinates[edit.pair.site]
        return ((edit.by_sae.a - edit.pair.a) @ basis).norm().item()

    largest = max(edits, key=compute_edit_norm)
    script = Path(sys.argv[0]).with_name("features.py").as_posix()
    print("\nTo see the features of the largest edit (any other row works the same way):")
    for feature, _ in largest.list_features():
        if feature is not None:
            flags = ["--site", largest.pair.site, "--feature", str(feature), *sae_flags]
            print("  " + shlex.join(["python", script, *flags]))


def parse_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("sentence", nargs="+")
    edit_flags = parser.add_mutually_exclusive_group(required=True)
    name: dict = {"type": normalize_name, "metavar": "NAME"}
    edit_flags.add_argument("--io", **name, help="the name to steer to")
    edit_flags.add_argument("--flip", action="store_true", help="swap the two names' positions")
    parser.add_argument("--answer", **name, help="the sentence's IO; default: GPT-2's prediction")
    parser.add_argument("--subject", **name, help="the sentence's S; default: the repeated name")
    return parser.parse_args()


def build_counterfactual(gpt2: run_all.GPT2, sentence: Sentence, new_io: str | None) -> Sentence:
    if new_io is None:
        return sentence.swap_names()
    if new_io in (sentence.io, sentence.s):
        raise UsageError(f"{new_io} is already in the sentence: --io takes a third name")
    validate_single_tokens(gpt2.tokenizer, [new_io])
    return sentence.replace_io(new_io)


def main() -> None:
    parser = build_sae_parser(__doc__, run_help="use this complete run's SAEs")
    args = parse_flags(parser)
    section = "si_out" if args.flip else "nm_out"
    run = find_run(args, [section], [args.variant]) if args.run else None
    settings = run.settings if run else build_small_settings(args, [section])
    gpt2 = run.gpt2 if run else run_all.GPT2(settings)

    sentence = parse_sentence(gpt2, " ".join(args.sentence), args.answer, args.subject)
    counterfactual = build_counterfactual(gpt2, sentence, args.io)
    print(f"Prompt:         {sentence.text.strip()}")
    print(f"Counterfactual: {counterfactual.text.strip()}")
    print(f"IO is {sentence.io} and S is {sentence.s}. If not, pass --answer and --subject.\n")

    if run:
        unseen = {sentence.io, counterfactual.io} - set(NAMES[: settings.names])
        if unseen and not args.flip:
            raise UsageError(f"that run never saw {min(unseen)}: leave out --run, to train on it")
        study, sae_flags = Study.from_run(run, [args.variant]), ["--run", str(args.run)]
    else:
        names = list(dict.fromkeys([sentence.io, sentence.s, counterfactual.io]))
        study = Study.train_on_names(gpt2, settings, args.cache, names)
        sae_flags = ["--names", *names]
    for flag in ("variant", "model", "cache"):
        if getattr(args, flag) != parser.get_default(flag):
            sae_flags += [f"--{flag}", str(getattr(args, flag))]

    prompt, target = (each.build_prompt(gpt2.tokenizer) for each in (sentence, counterfactual))
    edits = edit_sites(study, args.variant, prompt, target)
    print_predictions(study, args.variant, prompt, edits)
    print_exchanges(study, edits)
    print_feature_commands(study, edits, sae_flags)


if __name__ == "__main__":
    with command_context():
        main()
