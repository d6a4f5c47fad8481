"""Does it generalise?

Train as Appendix A says: on two templates and half of the words. Then test on the third
template, with new words too, and with the names moved to other positions. An edit that needs a
vector or F1 scores for a name never seen in training is undefined.
"""

from collections import defaultdict
from dataclasses import replace

import _project  # noqa: F401
import matplotlib
import torch
from _shared import STEERABLE, Estimate, Label, Study, build_parser, find_run, format_interval

import editing
import ioi_data
import run_all
from ioi_data import NAMES, OBJECTS, PLACES, TEMPLATES
from support import figures, report, run_directory
from support.errors import command_context
from support.validation import resolve_settings

Scores = dict[str, dict[Label, dict[str, Estimate]]]  # cross-section -> method -> test -> accuracy
OPENINGS = ("When", "Later that day,", "After a long week at work,")  # move names by -1, 2 and 5
MOVED = [template.replace("Then,", opening) for template in TEMPLATES[:2] for opening in OPENINGS]
TESTS = {  # the templates, and which half of the words
    "like training": (TEMPLATES[:2], 0),
    "third template": (TEMPLATES[2:], 0),
    "new words too": (TEMPLATES[2:], 1),
    "names moved": (MOVED, 0),
}


def select_words(half: int, settings: run_all.Settings) -> dict:
    names = NAMES[: settings.names]
    return {"names": names[half::2], "objects": OBJECTS[half::2], "places": PLACES[half::2]}


def train_on_half(run: run_all.Run) -> Study:
    settings = replace(
        run.settings,
        templates=TEMPLATES[:2],
        train_prompts=run.settings.train_prompts // 2,
        test_prompts=run.settings.test_prompts // 2,
        variants=("gated", "topk"),
        sweeps={**run.settings.sweeps, "topk": [3]},
        regimes=("agnostic", "aware", "blind"),
    )
    settings = resolve_settings(settings)
    prompts = run_all.draw_prompts(run.gpt2.tokenizer, settings, **select_words(0, settings))
    data = run_all.record_data(run.gpt2, prompts, settings.cross_sections, run.cache)
    return Study.train(run.gpt2, settings, run.cache, data)


def score_test_sets(study: Study) -> Scores:
    gpt2, settings, cache = study.gpt2, study.settings, study.cache
    train = study.data.train.prompts
    scores: Scores = defaultdict(lambda: defaultdict(dict))
    for title, (templates, half) in TESTS.items():
        prompts = ioi_data.sample(
            gpt2.tokenizer,
            settings.test_prompts,
            seed=title,
            avoid=[train, study.data.selection.prompts],
            templates=templates,
            **select_words(half, settings),
        )
        test = run_all.record_split(gpt2, "test", prompts, study.sections, cache)
        data = replace(study.data, test=test)
        has_known_names = torch.isin(prompts.labels["io"], train.labels["io"]).all()

        for attribute in sorted({section.attribute for section in study.sections.values()}):
            sections = {name: s for name, s in study.sections.items() if s.attribute == attribute}
            methods = study.build_methods()
            if not has_known_names:
                methods = build_new_name_methods(study, attribute)
            for outcome in run_all.steer(gpt2, data, methods, sections, cache):
                accuracy = editing.accuracy(outcome.predicted, outcome.truth)
                scores[outcome.cross_section][outcome.method, outcome.regime][title] = accuracy
    return scores


def build_new_name_methods(study: Study, attribute: str) -> run_all.Methods:
    """Those that are defined without a vector or F1 scores for the prompt's names."""
    methods = study.build_methods()
    if attribute == "pos":  # The usual supervised edit fails only in its magnitude, so drop that.
        return methods | {("supervised", "any"): make_supervised_pos_method(study)}
    return {
        (name, regime): method
        for (name, regime), method in methods.items()
        if name == "no_edit" or regime == "agnostic"
    }


def make_supervised_pos_method(study: Study) -> run_all.Method:
    def edit(pair: run_all.Pair) -> run_all.Edit:
        edited = study.dictionaries[pair.site].edit(pair.a @ pair.basis, "pos", pair.old, pair.new)
        return run_all.Edit(edited @ pair.basis.inverse(), magnitude=torch.nan)

    return edit


@matplotlib.rc_context(figures.STYLE)
def draw_scores(scores: Scores) -> figures.Figure:
    markers = {("no_edit", "any"): "s", ("supervised", "any"): "o"}
    markers |= {("gated", "aware"): "^", ("topk", "aware"): "v"}
    figure = figures.Figure((11, 4.2), layout="constrained")
    [axes] = figure.subplots(1, len(scores), sharey=True, squeeze=False)
    for ax, (section, by_method) in zip(axes, scores.items()):
        for index, (label, marker) in enumerate(markers.items()):
            colour = figures.COLOURS[label[0]]
            for x, title in enumerate(TESTS):
                if title in by_method[label]:
                    accuracy, low, high = by_method[label][title]
                    offset_x = x + 0.17 * index - 0.25
                    ax.vlines(offset_x, low, high, colour)
                    ax.plot(offset_x, accuracy, marker, color=colour, ms=5)
                elif label[0] == "supervised":
                    ax.text(x, 0.6, "undefined", rotation=90, ha="center", va="center")
        ax.set_xticks(range(len(TESTS)), list(TESTS), rotation=40, ha="right")
        ax.set(title=section, ylim=(-0.02, 1.02))
    axes[0].set_ylabel("edit accuracy")
    handles = []
    for (method, regime), marker in markers.items():
        name = figures.format_method(method) + ("" if regime == "any" else f", {regime}")
        handles.append(figures.make_legend_handle(name, figures.COLOURS[method], marker))
    figure.legend(handles=handles, loc="outside upper center", ncols=4)
    return figure


def main() -> None:
    run = find_run(build_parser(__doc__).parse_args(), STEERABLE)
    scores = score_test_sets(train_on_half(run))
    for section, by_method in scores.items():
        rows = []
        for label, by_test in by_method.items():
            cells = [format_interval(by_test[t]) if t in by_test else "undefined" for t in TESTS]
            rows.append(["/".join(label), *cells])
        print(report.format_table([section, *TESTS], rows), end="\n\n")
    run_directory.write_outputs(
        run.out, {"generalisation.png": figures.render_png(draw_scores(scores))}
    )
    print(f"Wrote {run.out / 'generalisation.png'}")


if __name__ == "__main__":
    with command_context():
        main()
