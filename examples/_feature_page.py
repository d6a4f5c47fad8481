"""One SAE feature's page: what activates it, what it detects, and what it writes to the logits."""

from typing import Any, NamedTuple

import _project  # noqa: F401
import matplotlib
import torch
from _shared import format_value
from torch import Tensor

import editing
import hooks
import ioi_data
from ioi_data import Prompts
from support import figures, report

TOP_COUNT = 8  # of prompts, of promoted tokens and of suppressed tokens
VALUE_COLOURS = ("#0072B2", "#E69F00", "#009E73")  # one for each of an attribute's best values
LOGIT_TITLE = "Direct effect on the next token's logits, relative to the largest"


class ValueScore(NamedTuple):
    """How well the feature detects one value of an attribute."""

    label: str
    f1: float
    mask: Tensor  # (prompt,) which prompts have the value


class FeaturePage(NamedTuple):
    title: str
    f: Tensor  # (prompt,) the feature's activation on each training prompt
    top_prompts: list[tuple[float, str]]
    scores: dict[str, list[ValueScore]]  # attribute -> its values with the highest F1
    promoted: list[tuple[str, float]]  # empty unless the site is a head's output
    suppressed: list[tuple[str, float]]


def build_page(
    gpt2: Any, prompts: Prompts, site: str, title: str, f: Tensor, direction: Tensor
) -> FeaturePage:
    kind, layer, head, role = ioi_data.parse_site(site)
    top_prompts = [
        (f[index].item(), format_prompt(gpt2.tokenizer, prompts[index], role))
        for index in f.topk(min(TOP_COUNT, int((f > 0).sum()))).indices.tolist()
    ]
    scores = {
        attribute: score_values(gpt2.tokenizer, f, attribute, labels)
        for attribute, labels in prompts.labels.items()
    }
    promoted, suppressed = [], []
    if kind == "z":
        effects = compute_logit_effects(gpt2.model, layer, head, direction)
        effects = effects / effects.abs().max()
        order = effects.argsort(descending=True).tolist()
        promoted = [(gpt2.tokenizer.decode(i), effects[i].item()) for i in order[:TOP_COUNT]]
        suppressed = [
            (gpt2.tokenizer.decode(i), effects[i].item()) for i in order[::-1][:TOP_COUNT]
        ]
    title += f", active on {int((f > 0).sum()):,} of {len(f):,} training prompts"
    return FeaturePage(title, f, top_prompts, scores, promoted, suppressed)


def format_prompt(tokenizer: Any, prompt: Prompts, role: str) -> str:
    """One prompt's text, with the token of `role` in brackets."""
    [tokens], index = prompt.sentences(), int(prompt.positions[role]) - 1  # without the BOS
    before, after = tokenizer.decode(tokens[:index]), tokenizer.decode(tokens[index + 1 :])
    return repr(f"{before}[{tokenizer.decode(tokens[index])}]{after}")


def score_values(tokenizer: Any, f: Tensor, attribute: str, labels: Tensor) -> list[ValueScore]:
    stats = editing.interpret(f[:, None], labels)
    f1, rows = stats.f1[:, 0].topk(min(len(VALUE_COLOURS), len(stats.values)))
    return [
        ValueScore(format_value(tokenizer, attribute, value), score, labels == value)
        for value, score in zip(stats.values[rows].tolist(), f1.tolist())
        if score > 0
    ]


def compute_logit_effects(model: Any, layer: int, head: int, direction: Tensor) -> Tensor:
    """What adding `direction` to a head's z adds to each logit, up to a positive factor: (token,).

    This is the direct path, through W_O, the final layer norm and the unembedding. It ignores
    the later layers, and the factor is the layer norm's division by the stream's norm.
    """
    W_O = model.transformer.h[layer].attn.c_proj.weight[hooks.get_columns(model.config, "z", head)]
    written = direction.to(W_O.device) @ W_O.float()  # (d_model,)
    normalized = (written - written.mean()) * model.transformer.ln_f.weight
    effects = model.transformer.wte.weight @ normalized
    return (effects - effects.mean()).cpu()  # a shift of all logits changes no probability


def format_page(page: FeaturePage) -> str:
    score_rows = []
    for scores in page.scores.values():
        for label, f1, mask in scores:
            active = page.f[mask & (page.f > 0)]
            count = f"{len(active)} of {int(mask.sum())}"
            score_rows.append([label, f"{f1:.2f}", count, active.mean().item()])
    parts = [
        page.title,
        report.format_table(["activation", "top prompts, read at [the token]"], page.top_prompts),
        report.format_table(["best values", "F1", "active on", "mean activation"], score_rows),
    ]
    if page.promoted:
        token_rows = [
            [f"{effect:+.2f} {token!r}" for token, effect in pair]
            for pair in zip(page.promoted, page.suppressed)
        ]
        parts += [f"{LOGIT_TITLE}:", report.format_table(["promoted", "suppressed"], token_rows)]
    else:
        parts.append("Only a head's output, z, writes to the logits, so no tokens are listed.")
    return "\n\n".join(parts)


@matplotlib.rc_context({"text.parse_math": False})  # a token may contain "$"
def draw_page(page: FeaturePage) -> figures.Figure:
    figure = figures.Figure((13, 7.5), layout="constrained")
    figure.suptitle(page.title, weight="bold")
    top, bottom = figure.subfigures(2, squeeze=False).flat
    prompt_ax, logit_ax = top.subplots(1, 2, width_ratios=[3, 1])
    prompt_ax.set_title("Top prompts, read at [the token]", loc="left", size=11)
    lines = [f"{activation:5.2f}  {text}" for activation, text in page.top_prompts]
    prompt_ax.text(0, 0.97, "\n".join(lines), va="top", family="monospace", size=9, linespacing=2.4)
    prompt_ax.axis("off")
    if page.promoted:
        draw_logit_effects(logit_ax, page)
    else:
        logit_ax.remove()
    axes = bottom.subplots(1, len(page.scores), sharey=True)
    for ax, scores in zip(axes, page.scores.values()):
        draw_histogram(ax, page.f, scores)
    axes[0].set_ylabel("prompts on which it is active")
    return figure


def draw_logit_effects(ax: Any, page: FeaturePage) -> None:
    tokens, effects = zip(*page.promoted, *reversed(page.suppressed))
    colours = [VALUE_COLOURS[0] if effect > 0 else "#D55E00" for effect in effects]
    ax.barh(range(len(tokens)), effects, color=colours)
    ax.set_yticks(range(len(tokens)), map(ascii, tokens), size=9)  # the font lacks many scripts
    ax.set(xlim=(-1.05, 1.05), xlabel="relative effect on the logit")
    ax.set_title("Promoted and suppressed tokens", size=11)
    ax.invert_yaxis()


def draw_histogram(ax: Any, f: Tensor, scores: list[ValueScore]) -> None:
    """The positive activations, stacked by the value of one attribute."""
    masks = [score.mask for score in scores]
    labels = [f"{score.label} (F1 {score.f1:.2f})" for score in scores]
    colours = list(VALUE_COLOURS[: len(scores)])
    others = ~torch.stack(masks).any(0)
    if (f[others] > 0).any():
        masks.append(others)
        labels.append("other values")
        colours.append("#BBBBBB")
    activations = [f[mask & (f > 0)].numpy() for mask in masks]
    ax.hist(activations, 30, range=(0, f.max().item()), stacked=True, color=colours, label=labels)
    ax.set_xlabel("activation")
    ax.locator_params(axis="y", integer=True)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=9, columnspacing=1)
