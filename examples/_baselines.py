"""The ways of editing one site that fair_comparison.py compares.

Each is a function from a `Pair` to the edited activations. The pair's `a_target` is the *source*:
the counterfactual, or a donor. An edit that sees only labels gets None there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import _project  # noqa: F401
import torch
import torch.nn.functional as F
from torch import Tensor

import editing
import run_all
import sae
import supervised
from ioi_data import Prompts
from run_all import Pair

Editor = Callable[[Pair], Tensor]
Change = Callable[[Pair], Tensor]  # what to add to each activation, in the head's basis


def apply_change(change: Change, pair: Pair) -> Tensor:
    """Edit by a change, using as much as the pair's level may see."""
    a, step = pair.a @ pair.basis, change(pair)
    has_source = pair.a_target is not None
    if has_source:  # Keep the change's direction, but read its length off the source.
        step = editing.copy_along(a, step, pair.a_target @ pair.basis) - a
    return (a + step) @ pair.basis.inverse()


# ---- Supervised ----


def compute_mean_difference(dictionary: supervised.Dictionary, pair: Pair) -> Tensor:
    return dictionary.lookup(pair.attribute, pair.new) - dictionary.lookup(pair.attribute, pair.old)


class Interactions:
    """A ridge regression in which what a name or template looks like may depend on Pos.

        a ≈ mean + Σ (w[label] + sign · w'[label])

    The sum is over the prompt's IO, S and template. The sign is -1 for ABB, and 1 for BAB.
    """

    ridge = 0.1

    def __init__(self, train: Prompts) -> None:
        self.values = {name: x.unique() for name, x in train.labels.items() if name != "pos"}
        self.values["template"] = train.template.unique()
        self.design = self.build_columns(train.labels | {"template": train.template})
        gram = self.design.T @ self.design  # the same at every site
        self.inverse_gram = (gram.double() + self.ridge * torch.eye(len(gram))).inverse()

    def build_columns(self, labels: dict[str, Tensor]) -> Tensor:
        one_hot = [labels[name][:, None] == values for name, values in self.values.items()]
        plain = torch.cat(one_hot, dim=1).float()
        pos_sign = 2 * labels["pos"][:, None] - 1
        return torch.cat([plain, plain * pos_sign], dim=1)

    def fit(self, a_train: Tensor) -> Change:
        centred = a_train - a_train.mean(0)
        weights = (self.inverse_gram @ (self.design.T @ centred).double()).float()

        def compute_change(pair: Pair) -> Tensor:
            new_labels = pair.labels | {pair.attribute: pair.new}
            return (self.build_columns(new_labels) - self.build_columns(pair.labels)) @ weights

        return compute_change


# ---- SAEs ----


def exchange_features(trained: Any, stats: editing.FeatureStats, regime: str, pair: Pair) -> Tensor:
    if regime == "blind":  # It ignores the target, but edit_with_sae encodes one regardless.
        pair = pair._replace(a_target=pair.a)
    return run_all.edit_with_sae(trained, pair, regime, stats).a


def make_sae_editors(trained: Any, stats: editing.FeatureStats) -> dict[str, Editor]:
    editors: dict[str, Editor] = {
        regime: partial(exchange_features, trained, stats, regime)
        for regime in ("agnostic", "aware", "blind")
    }

    def compute_aware_change(pair: Pair) -> Tensor:
        return (editors["aware"](pair) - pair.a) @ pair.basis

    editors["one number"] = partial(apply_change, compute_aware_change)
    return editors


def make_context_editors(
    trained: Any, f_train: Tensor, train: Prompts, attribute: str
) -> list[Editor]:
    """Blind edits that each use one more of the prompt's labels. The interactions use them all.

    Each treats the attribute and that label as a single attribute, so that "IO comes first,
    and S is John" can have a feature and a strength of its own.
    """
    labels = train.labels | {"template": train.template}
    others = ["s", "io", "template"] if attribute == "pos" else ["pos", "template"]
    editors: list[Editor] = []
    for other in others:
        combinations = torch.cartesian_prod(labels[attribute].unique(), labels[other].unique())
        all_values = combine_labels(combinations[:, 0], combinations[:, 1])
        stats = editing.interpret(
            f_train, combine_labels(labels[attribute], labels[other]), all_values
        )
        for match_strength in (False, True):
            editors.append(partial(edit_in_context, trained, stats, other, match_strength))
    return editors


def combine_labels(value: Tensor, other_value: Tensor) -> Tensor:
    return value * 100_000 + other_value  # no token id is that large


def edit_in_context(
    trained: Any, stats: editing.FeatureStats, other: str, match_strength: bool, pair: Pair
) -> Tensor:
    old, new = (
        combine_labels(pair.old, pair.labels[other]),
        combine_labels(pair.new, pair.labels[other]),
    )
    exchange = editing.blind(trained.encode(pair.a), stats, old, new)
    if match_strength:  # If the removed feature is stronger than its mean, so is the added one.
        mean_alpha = stats.mean_activation[stats.get_rows(old), exchange.removed]
        strength = (exchange.alpha / mean_alpha.clamp(min=1e-6)).clamp(
            max=2
        )  # `mean_alpha` may be near 0
        exchange = exchange._replace(beta=exchange.beta * strength)
    return editing.apply(pair.a, exchange, trained.W_dec)


# ---- Controls ----


class Frozen(sae.Gated):
    """A gated SAE that learns to read its random starting directions, but can't turn them.

    Defining this class makes "frozen" a variant that `run_all.train_saes` can train.
    """

    vmaps = True

    def decode(self, f: Tensor) -> Tensor:
        zero = 0 * self.W_dec[0, 0]  # training expects W_dec to have a gradient: now it has 0
        return f @ self.W_dec.detach() + self.b_dec + zero


class KMeans:
    """Clusters, as an SAE with one feature active at strength 1. An edit swaps whole centroids."""

    def __init__(self, a_train: Tensor, basis: Tensor, k: int) -> None:
        self.basis, x = basis, a_train @ basis
        rng = torch.Generator().manual_seed(0)
        self.centroids = x[torch.randperm(len(x), generator=rng)[:k]]
        for _ in range(15):  # Lloyd's algorithm. An empty cluster stays where it is.
            nearest = self.find_nearest(x)
            counts = nearest.bincount(minlength=len(self.centroids))[:, None]
            sums = torch.zeros_like(self.centroids).index_add(0, nearest, x)
            self.centroids = torch.where(counts > 0, sums / counts, self.centroids)
        self.W_dec = self.centroids @ basis.inverse()

    def find_nearest(self, x: Tensor) -> Tensor:
        return torch.cat(
            [torch.cdist(rows, self.centroids).min(1).indices for rows in x.split(1024)]
        )

    def encode(self, a: Tensor) -> Tensor:
        return F.one_hot(self.find_nearest(a @ self.basis), len(self.centroids)).float()


def make_pca_change(a_train: Tensor, difference: Change) -> Change:
    """The part of the mean difference that lies along one principal component, the best one."""
    components = torch.linalg.eigh(a_train.T.cov()).eigenvectors.T  # (component, d)

    def compute_change(pair: Pair) -> Tensor:
        along_each = difference(pair) @ components.T  # (prompt, component)
        best = along_each.abs().argmax(1)
        return along_each.gather(1, best[:, None]) * components[best]

    return compute_change
