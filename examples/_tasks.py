"""The tasks on which default_recipe.py compares recipes, all in one form."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import _project  # noqa: F401
import greater_than
import own_task
import torch
from torch import Tensor

import hooks
import run_all
import sae

GPT2 = "openai-community/gpt2"
SMOL_LM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Task(NamedTuple):
    """Activations are (site, prompt, d), and labels (prompt,)."""

    a_train: Tensor
    labels: Tensor  # of the training prompts
    a: Tensor  # the test prompts, as are the rest
    a_target: Tensor
    old: Tensor
    new: Tensor
    score: Callable[[Sequence[Tensor]], list[float]]  # the accuracy of each edited version of `a`


# ---- Tasks that are pairs of sentences. An edit works if the model prefers the new answer. ----

AGREEMENT_HEADS = {  # the six with the largest effect on selection prompts
    GPT2: [(7, 4), (8, 5), (10, 9), (11, 10), (10, 5), (6, 0)],
    SMOL_LM2: [(26, 0), (27, 8), (27, 7), (18, 1), (25, 2), (22, 3)],
}

WOMEN = "Mary Alice Sarah Emma Laura Susan Anna Julia Karen Linda Nancy Helen".split()
MEN = "John Tom David James Peter Paul Mark Kevin Brian George Henry Frank".split()
EVENTS = [
    "missed the train", "lost the key", "won the prize", "read the letter", "left the party",
    "sold the house", "broke the window", "found the money", "passed the exam", "saw the doctor",
]  # fmt: skip
PRONOUN_TEMPLATES = ["Because {} {},", "After {} {} last week,", "It is said that when {} {},"]
PRONOUN_PAIRS = [
    (template.format(woman, event), template.format(man, event), "she", "he")
    for template in PRONOUN_TEMPLATES
    for event in EVENTS
    for woman, man in zip(WOMEN, MEN)
]

MONTHS = """
January February March April May June July August September October November December
""".split()
MONTH_TEMPLATES = [
    "The {} began in {}, and one month later it ended, in",
    "We moved the {} from {} to the next month,",
    "The {} takes two months: {} and",
]
OCCASIONS = """
trial festival course strike season project tour race show war contest harvest repair study
campaign survey voyage hearing market drought
""".split()


def list_month_pairs() -> list[own_task.SentencePair]:
    """Each sentence is in one pair, with a random other month."""
    rng = random.Random(0)
    pairs = []
    for template, occasion in itertools.product(MONTH_TEMPLATES, OCCASIONS):
        order = rng.sample(range(12), 12)
        for i, j in zip(order[:6], order[6:]):
            first, second = (template.format(occasion, MONTHS[index]) for index in (i, j))
            pairs.append((first, second, MONTHS[(i + 1) % 12], MONTHS[(j + 1) % 12]))
    return pairs


def build_pair_task(
    model_name: str,
    sentence_pairs: Sequence[own_task.SentencePair],
    locations: Sequence[tuple[str, int, int | None]] | None = None,
) -> Task:
    """At each (kind, layer, head) of `locations`, or else at the six heads that a sweep finds."""
    if model_name == GPT2:
        model, tokenizer = hooks.load_gpt2(bf16=sae.has_fast_bf16(torch.device("cpu")))
    else:
        model, tokenizer = hooks.load_model(model_name)
    pairs = own_task.build_pairs(tokenizer, sentence_pairs)
    train, selection, test = own_task.split_pairs(pairs, selection_count=100, test_count=100)
    if locations is None:
        effects = own_task.sweep_heads(model, selection.select_rows(range(24)))
        locations = [("z", layer, head) for layer, head in own_task.select_heads(effects, 6)]

    def capture(prompts: own_task.Pairs) -> Tensor:
        sites = [(*location, prompts.ends) for location in locations]
        return own_task.capture_sites(model, prompts, sites)

    def score(edits: Sequence[Tensor]) -> list[float]:
        sites = [(*location, test.ends) for location in locations]
        return own_task.score_patches(model, test, [(sites, edit) for edit in edits]).tolist()

    return Task(
        a_train=capture(train),
        labels=train.answers[:, 0],
        a=capture(test),
        a_target=capture(test.swap_sentences()),
        old=test.answers[:, 0],
        new=test.answers[:, 1],
        score=score,
    )


def build_agreement_task(model_name: str) -> Task:
    locations = [("z", layer, head) for layer, head in AGREEMENT_HEADS[model_name]]
    return build_pair_task(model_name, own_task.SENTENCE_PAIRS, locations)


# ---- Tasks with many answers. An edit works if the likeliest is that of the ground truth. ----


def build_greater_than_task() -> Task:
    """The prompts, sites and coordinates of greater_than.py."""
    gpt2 = greater_than.Task("cpu")
    test, rest = greater_than.split_stories(greater_than.draw_stories(gpt2.tokenizer), 500)
    _, rest = greater_than.split_stories(rest, 300)  # the selection prompts
    train = rest[:4000]
    a_target = gpt2.record_activations([greater_than.make_counterfactual(s) for s in test])

    def score(edits: Sequence[Tensor]) -> list[float]:
        predicted = gpt2.predict_end_years(test, [a_target, *edits]).argmax(-1)
        return (predicted[1:] == predicted[0]).float().mean(1).tolist()

    return Task(
        a_train=gpt2.record_activations(train),
        labels=torch.tensor([story.year for story in train]),
        a=gpt2.record_activations(test),
        a_target=a_target,
        old=torch.tensor([story.year for story in test]),
        new=torch.tensor([story.new_year for story in test]),
        score=score,
    )


def build_ioi_task(run: run_all.Run, data: run_all.Data, cross_section: str) -> Task:
    """One of a run's cross-sections, on its raw activations."""
    attribute, sites = run.settings.cross_sections[cross_section]
    pairs = [data.get_pair(data.test, site, attribute) for site in sites]
    a_target = torch.stack([pair.a_target for pair in pairs])

    def score(edits: Sequence[Tensor]) -> list[float]:
        patches = [dict(zip(sites, edit)) for edit in [a_target, *edits]]
        predicted = run_all.run_patches(run.gpt2, data.test.prompts, patches, run.cache)
        return (predicted[1:] == predicted[0]).float().mean(1).tolist()

    return Task(
        a_train=torch.stack([data.train.a[site] for site in sites]),
        labels=data.train.prompts.labels[attribute],
        a=torch.stack([pair.a for pair in pairs]),
        a_target=a_target,
        old=pairs[0].old,
        new=pairs[0].new,
        score=score,
    )
