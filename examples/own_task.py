"""A template for a task of your own: find its heads, then steer them with SAEs.

Copy this file beside hooks.py, sae.py, supervised.py and editing.py, and replace SENTENCE_PAIRS.

    python own_task.py --model HuggingFaceTB/SmolLM2-135M-Instruct

1. Patch each head's output at the last token with its value on the counterfactual sentence, and
   draw the effects as a layer x head heatmap.
2. Take the heads with the largest positive effect.
3. At those heads, compare a supervised edit with one exchange of SAE features. The attribute that
   is edited is the answer, so each answer must occur in many sentences.

The heads are chosen on selection prompts, the features are fitted on training prompts, and the
edits are scored on test prompts. No sentence is in two of the three.
"""

import argparse
import itertools
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the four files' directory in a clone
import editing
import hooks
import sae
import supervised

# ---- The task: subject-verb agreement. Replace this part. ----

TEMPLATES = [
    "The {subject} near the {distractor}",
    "The {subject} behind the old {distractor}",
    "I think that the {subject} next to the {distractor}",
    "As far as we know, the {subject} in front of the {distractor}",
]
NOUNS = "key car door book table tree bird dog girl boy farmer doctor road lamp wall boat".split()

# (sentence, counterfactual sentence, answer, counterfactual answer). The two sentences have the
# same number of tokens, and each answer is one token. Pairs may differ in length.
SENTENCE_PAIRS = [
    (
        template.format(subject=subject, distractor=distractor + suffix),
        template.format(subject=subject + "s", distractor=distractor + suffix),
        "is",
        "are",
    )
    for template in TEMPLATES
    for subject, distractor in itertools.permutations(NOUNS, 2)
    for suffix in ("", "s")
]

# ---- Prompts ----

type SentencePair = tuple[str, str, str, str]
type Head = tuple[int, int]  # layer, head


class Pairs(NamedTuple):
    tokens: Tensor  # (prompt, position), padded on the right
    counterfactual_tokens: Tensor  # (prompt, position)
    ends: Tensor  # (prompt,), the position of the last real token
    answers: Tensor  # (prompt, 2), the token ids of the answer and the counterfactual answer

    def get_mask(self) -> Tensor:
        return torch.arange(self.tokens.shape[1]) <= self.ends[:, None]

    def select_rows(self, rows: Sequence[int]) -> Pairs:
        return Pairs(*(tensor[list(rows)] for tensor in self))

    def swap_sentences(self) -> Pairs:
        return Pairs(self.counterfactual_tokens, self.tokens, self.ends, self.answers.flip(1))


def encode_sentence(tokenizer: Any, sentence: str, answer: str) -> tuple[list[int], int]:
    """The sentence's tokens, after a BOS if the tokenizer has one, and the answer's token."""
    if not sentence.strip() or not answer.strip(" "):
        raise ValueError(f"a sentence or its answer is empty: {sentence!r}, {answer!r}")
    if answer[0].isalnum() and not (sentence[-1] + answer[0]).isdigit():
        answer = " " + answer  # a new word, unlike the "32" in "17" + "32"
    sentence = sentence.rstrip(" ")
    tokens = tokenizer.encode(sentence, add_special_tokens=False)
    completed = tokenizer.encode(sentence + answer, add_special_tokens=False)
    if completed[:-1] != tokens:
        pieces = [tokenizer.decode([token]) for token in completed]
        raise ValueError(f"the answer {answer!r} must be one token after its sentence: {pieces}")
    if tokenizer.bos_token_id not in (None, tokens[0]):
        tokens = [tokenizer.bos_token_id, *tokens]
    return tokens, completed[-1]


def build_pairs(tokenizer: Any, sentence_pairs: Sequence[SentencePair]) -> Pairs:
    """Tokenize and validate the pairs."""
    if not sentence_pairs:
        raise ValueError("there are no sentence pairs")
    originals, counterfactuals, answers = [], [], []
    for pair in sentence_pairs:
        if isinstance(pair, str) or len(pair) != 4:
            raise ValueError(f"a pair is two sentences and then their two answers, not {pair!r}")
        tokens, answer = encode_sentence(tokenizer, pair[0], pair[2])
        other_tokens, other_answer = encode_sentence(tokenizer, pair[1], pair[3])
        if len(tokens) != len(other_tokens):
            raise ValueError(
                f"the sentences of a pair must align, but {pair[0]!r} has {len(tokens)} tokens "
                f"and {pair[1]!r} has {len(other_tokens)}"
            )
        if tokens == other_tokens or answer == other_answer:
            raise ValueError(f"a pair needs two different sentences and answers, not {pair!r}")
        originals.append(torch.tensor(tokens))
        counterfactuals.append(torch.tensor(other_tokens))
        answers.append((answer, other_answer))
    return Pairs(
        tokens=pad_sequence(originals, batch_first=True),
        counterfactual_tokens=pad_sequence(counterfactuals, batch_first=True),
        ends=torch.tensor([len(original) - 1 for original in originals]),
        answers=torch.tensor(answers),
    )


def split_pairs(
    pairs: Pairs,
    train_count: int = 400,
    selection_count: int = 16,
    test_count: int = 50,
    seed: int = 0,
) -> tuple[Pairs, Pairs, Pairs]:
    """Training, selection and test prompts that share no sentence.

    The counts are upper limits, in pairs. Each pair gives two prompts, one for each direction of
    the edit. Test pairs with an answer that training lacks are dropped: it has no feature.
    """
    sides = zip(pairs.tokens.tolist(), pairs.counterfactual_tokens.tolist())
    sentences = [frozenset(map(tuple, side)) for side in sides]
    remaining = list({pair: row for row, pair in enumerate(sentences)}.values())  # no duplicates
    random.Random(seed).shuffle(remaining)
    fifth = len(remaining) // 5
    splits = []
    for count in (min(test_count, fifth), min(selection_count, fifth), train_count):
        splits.append(remaining[:count])
        used = {sentence for row in remaining[:count] for sentence in sentences[row]}
        remaining = [row for row in remaining if used.isdisjoint(sentences[row])]
    test, selection, train = splits
    test = [row for row in test if torch.isin(pairs.answers[row], pairs.answers[train]).all()]
    if not (train and selection and test):
        raise ValueError(
            f"{len(sentences)} pairs are too few for training, selection and test prompts that "
            "share no sentence: write more sentences for each answer"
        )

    def add_swapped(rows: list[int]) -> Pairs:
        selected = pairs.select_rows(rows)
        return Pairs(*(torch.cat(both) for both in zip(selected, selected.swap_sentences())))

    return add_swapped(train), add_swapped(selection), add_swapped(test)


# ---- Activation patching ----


def list_sites(pairs: Pairs, heads: Sequence[Head]) -> list[hooks.Site]:
    """Each head's output at the last token."""
    return [("z", layer, head, pairs.ends) for layer, head in heads]


def capture_sites(model: hooks.Model, pairs: Pairs, sites: Sequence[hooks.Site]) -> Tensor:
    """(site, prompt, width). For the counterfactuals' values, pass `pairs.swap_sentences()`."""
    return hooks.capture(model, pairs.tokens, sites, attention_mask=pairs.get_mask())


def compute_logit_differences(model: hooks.Model, pairs: Pairs, patches: Sequence) -> Tensor:
    """The counterfactual answer's logit minus the answer's under each (sites, values) patch."""
    logits = hooks.run_patches(
        model, pairs.tokens, pairs.ends, patches, pairs.answers, attention_mask=pairs.get_mask()
    )
    return logits[:, :, 1] - logits[:, :, 0]  # (patch, prompt)


def sweep_heads(model: hooks.Model, pairs: Pairs) -> Tensor:
    """Each head's effect on the mean logit difference, (layer, head).

    An effect of 0 is no change, and 1 is the change from running the counterfactual itself.
    """
    shape = model.config.num_hidden_layers, model.config.num_attention_heads
    [clean] = compute_logit_differences(model, pairs, [([], [])])
    [swapped] = compute_logit_differences(model, pairs.swap_sentences(), [([], [])])
    full_effect = (-swapped - clean).mean()
    if full_effect <= 0:
        raise ValueError("the model does not do this task: it prefers each sentence's other answer")
    sites = list_sites(pairs, list(itertools.product(range(shape[0]), range(shape[1]))))
    values = capture_sites(model, pairs.swap_sentences(), sites)
    patches = [([site], [value]) for site, value in zip(sites, values)]
    patched = compute_logit_differences(model, pairs, patches)  # (layer * head, prompt)
    return ((patched - clean).mean(1) / full_effect).reshape(shape)


def select_heads(effects: Tensor, count: int) -> list[Head]:
    """The heads with the largest effects, largest first."""
    indices = effects.flatten().argsort(descending=True)[:count]
    return [divmod(index, effects.shape[1]) for index in indices.tolist()]


# ---- Edits ----


def compute_edits(
    a_train: Tensor, labels: Tensor, a: Tensor, a_target: Tensor, answers: Tensor
) -> dict[str, Tensor]:
    """One site's activations `a` (prompt, width) after each method's edit."""
    old, new = answers.unbind(1)
    dictionary = supervised.fit(a_train, {"answer": labels})
    trained = sae.train(a_train)
    f, f_target, u = trained.encode(a), trained.encode(a_target), trained.W_dec
    stats = editing.interpret(trained.encode(a_train), labels)
    return {
        "no edit": a,
        "ground truth": a_target,
        "supervised": dictionary.edit(a, "answer", old, new),
        "SAE, agnostic": editing.apply(a, editing.agnostic(a, a_target, f, f_target, u), u),
        "SAE, aware": editing.apply(a, editing.aware(f, f_target, stats, old, new), u),
    }


def score_patches(model: hooks.Model, pairs: Pairs, patches: Sequence) -> Tensor:
    """For each patch, the fraction of prompts that prefer the counterfactual answer, (patch,)."""
    return (compute_logit_differences(model, pairs, patches) > 0).float().mean(1)


def compare_edits(
    model: hooks.Model, train: Pairs, test: Pairs, heads: Sequence[Head]
) -> dict[str, float]:
    """Each method's score on `test`, when it edits all of `heads` in one pass."""
    sites = list_sites(test, heads)
    a_train = capture_sites(model, train, list_sites(train, heads))
    a = capture_sites(model, test, sites)
    a_target = capture_sites(model, test.swap_sentences(), sites)
    edits = [
        compute_edits(a_train[i], train.answers[:, 0], a[i], a_target[i], test.answers)
        for i in range(len(sites))
    ]
    patches = [(sites, [edit[method] for edit in edits]) for method in edits[0]]
    return dict(zip(edits[0], score_patches(model, test, patches).tolist()))


# ---- Output ----


def draw_heatmap(effects: Tensor, heads: Sequence[Head], title: str) -> Figure:
    figure = Figure(figsize=(6, 5), dpi=130, layout="constrained")
    axes = figure.subplots()
    limit = effects.abs().max().item()
    image = axes.imshow(effects, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    for layer, head in heads:
        color = "white" if effects[layer, head].abs() > limit / 2 else "black"
        axes.text(head, layer, f"{layer}.{head}", ha="center", va="center", size=7, color=color)
    axes.set(xlabel="Head", ylabel="Layer")
    axes.set_title(f"Patching one head's output at the last token\n{title}", parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(16, integer=True))
    figure.colorbar(image, label="Fraction of the counterfactual's change in logit difference")
    return figure


def save_figure(figure: Figure, path: Path) -> Path:
    """Save to `path` or, if it exists, to the first unused of name-2.png, name-3.png, ..."""
    candidate, number = path, 1
    while candidate.exists(follow_symlinks=False):
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    with candidate.open("xb") as file:
        figure.savefig(file, format=path.suffix[1:])
    return candidate


def run_task(model_name: str, device: str, head_count: int, output_path: Path) -> None:
    output_path.parent.mkdir(parents=True, exist_ok=True)
    model, tokenizer = hooks.load_model(model_name, device)
    train, selection, test = split_pairs(build_pairs(tokenizer, SENTENCE_PAIRS))
    counts = [len(pairs.tokens) for pairs in (train, selection, test)]
    print("Prompts: {} training, {} selection, {} test".format(*counts), flush=True)

    effects = sweep_heads(model, selection)
    heads = select_heads(effects, head_count)
    print("Heads:", ", ".join(f"{i}.{j} ({effects[i, j]:.2f})" for i, j in heads))
    saved_path = save_figure(draw_heatmap(effects, heads, model_name), output_path)
    print("Heatmap:", saved_path, flush=True)

    scores = compare_edits(model, train, test, heads)
    print("Fraction of test prompts that prefer the counterfactual answer:")
    for method, score in scores.items():
        print(f"  {method:<14}{score:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a directory")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--heads", type=int, default=6, help="how many heads to edit (default: 6)")
    parser.add_argument(
        "--out", type=Path, default="own_task.png", help="the heatmap's path; never overwritten"
    )
    args = parser.parse_args()
    if args.heads < 1:
        parser.error(f"--heads must be at least 1, not {args.heads}")
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error(f"--out must end in .png, .pdf or .svg, not {str(args.out)!r}")
    try:
        torch.empty(0, device=args.device)
    except (RuntimeError, AssertionError) as error:  # a CPU build asserts that it has no CUDA
        parser.error(f"--device {args.device} is not available: {error}")
    try:
        run_task(args.model, args.device, args.heads, args.out)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
