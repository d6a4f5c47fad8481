"""Steer with a sparse autoencoder (SAE): take one feature out of an activation, and put one in.

Say `a` is an activation on a prompt about Mary, and we want the model to act as if it had read
Alice. The name is the *attribute*, Mary its old value and Alice its new one. The prompt with Alice
in it is the *counterfactual*, and its activation, `a_target`, is what a perfect edit would give.

This is Sections 3.2 and 4.2 and Appendix B of "Sparse Autoencoders Match Supervised Features for
Model Steering on the IOI Task" (Makelov, 2024). Every edit has the form

    a_edited = a - alpha * u[removed] + beta * u[added]

and the *regimes* differ only in how they choose the two features:

    agnostic   whichever bring `a` closest to `a_target`
    aware      those that best detect the attribute's old and new values, by F1 score
    blind      like aware, but never looking at the counterfactual (not in the paper)
    at_random  any active ones, as a control (not in the paper)

    f, f_target = trained.encode(a), trained.encode(a_target)  # with any SAE
    exchange = agnostic(a, a_target, f, f_target, trained.W_dec)
    a_edited = apply(a, exchange, trained.W_dec)

Activations `a` are (prompt, d). Coefficients `f` are (prompt, feature), and 0 unless the feature
is active. They may be negative. Decoder directions `u` are (feature, d), in the units of `a`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 1024  # prompts at a time, where all at once would need too much memory


class Exchange(NamedTuple):
    """Each field is (prompt,). With no feature to choose, a coefficient is 0 and does nothing."""

    removed: Tensor  # which feature goes out
    alpha: Tensor  # its coefficient
    added: Tensor  # which feature comes in
    beta: Tensor  # its coefficient


def apply(a: Tensor, exchange: Exchange, u: Tensor) -> Tensor:
    removed, alpha, added, beta = exchange
    _check_tensors(a=(a, "prompt d"), u=(u, "feature d"), **_describe_fields(exchange))
    return a - alpha[:, None] * u[removed] + beta[:, None] * u[added]


def apply_several(a: Tensor, exchanges: Sequence[Exchange], u: Tensor) -> Tensor:
    for exchange in exchanges:
        a = apply(a, exchange, u)
    return a


def _select_best_active(f: Tensor, score: Callable[[slice], Tensor]) -> tuple[Tensor, Tensor]:
    """Each prompt's active feature with the highest score, and its coefficient.

    `score(rows)` scores every feature for those prompts. Ties go to the first feature.
    """
    best_indices = []
    for start in range(0, len(f), CHUNK):
        rows = slice(start, start + CHUNK)
        best_indices.append(score(rows).masked_fill(f[rows] == 0, -math.inf).max(1).indices)
    best = torch.cat(best_indices)
    return best, f.gather(1, best[:, None])[:, 0]


# ---- Interpretation-agnostic edits ----


def agnostic(a: Tensor, a_target: Tensor, f: Tensor, f_target: Tensor, u: Tensor) -> Exchange:
    """Greedily: the best removal, then the best addition. They may be the same feature."""
    _check_tensors(
        a=(a, "prompt d"),
        a_target=(a_target, "prompt d"),
        f=(f, "prompt feature"),
        f_target=(f_target, "prompt feature"),
        u=(u, "feature d"),
    )
    gap = a_target - a
    removed, alpha = _select_best_active(f, lambda rows: _compute_gain(gap[rows], -f[rows], u))
    remaining_gap = gap + alpha[:, None] * u[removed]
    added, beta = _select_best_active(
        f_target, lambda rows: _compute_gain(remaining_gap[rows], f_target[rows], u)
    )
    return Exchange(removed, alpha, added, beta)


def _compute_gain(gap: Tensor, c: Tensor, u: Tensor) -> Tensor:
    """How much adding c[j] * u[j] shrinks the squared gap, for every feature j at once.

    |gap|² - |gap - c u|² = 2 c (gap · u) - c² |u|², so the edited vectors are never built.
    """
    gap, u = gap.float(), u.float()
    return c * (2 * gap @ u.T - c * u.square().sum(1))


def agnostic_several(
    a: Tensor, a_target: Tensor, f: Tensor, f_target: Tensor, u: Tensor, count: int
) -> list[Exchange]:
    """Exchanges for `apply_several` (not in the paper). Each starts where the last one ended.

    With enough of them, this copies the counterfactual's whole reconstruction.
    """
    exchanges = []
    for _ in range(count):
        exchange = agnostic(a, a_target, f, f_target, u)
        exchanges.append(exchange)
        a = apply(a, exchange, u)
        # No feature goes out twice, or comes in twice.
        f = f.scatter(1, exchange.removed[:, None], 0)
        f_target = f_target.scatter(1, exchange.added[:, None], 0)
    return exchanges


# ---- Interpretation-aware edits ----


class FeatureStats(NamedTuple):
    """How each feature relates to each value of one attribute."""

    values: Tensor  # (value,), increasing
    f1: Tensor  # (value, feature)
    mean_activation: (
        Tensor  # (value, feature), the mean coefficient when it is active for that value
    )

    def get_rows(self, labels: Tensor) -> Tensor:
        """Each label's row in `f1` and `mean_activation`."""
        labels = labels.to(self.values.device).contiguous()
        unseen = labels[~torch.isin(labels, self.values)]
        if len(unseen):
            raise ValueError(f"no F1 scores for the value {unseen[0].item()}: it was never seen")
        return torch.searchsorted(self.values, labels)


def interpret(f: Tensor, labels: Tensor, values: Tensor | None = None) -> FeatureStats:
    """Score every feature as a detector of every value (Appendix B). Use training prompts.

    With F the prompts where a feature is active and A those with a value, the harmonic mean of
    precision |F ∩ A| / |F| and recall |F ∩ A| / |A| is F1 = 2 |F ∩ A| / (|F| + |A|).
    `values` may list more than occur in `labels`; every feature scores 0 for those.
    """
    _check_tensors(f=(f, "prompt feature"), labels=(labels, "prompt"))
    labels = labels.to(f.device).contiguous()
    values = labels if values is None else torch.cat([labels, values.to(f.device)])
    values = values.unique()
    row_of_prompt = torch.searchsorted(values, labels)

    both = torch.zeros(len(values), f.shape[1], device=f.device)  # |F ∩ A|
    total = torch.zeros_like(both)  # of the coefficients on those prompts
    for rows, chunk in zip(row_of_prompt.split(CHUNK), f.split(CHUNK)):
        chunk = chunk.float()
        both.index_add_(0, rows, chunk.sign().abs_())  # 1 where active, else 0
        total.index_add_(0, rows, chunk)
    active = both.sum(0)  # |F|
    has_value = row_of_prompt.bincount(minlength=len(values))[:, None]  # |A|
    f1 = 2 * both / (active + has_value).clamp(min=1)
    return FeatureStats(values, f1, mean_activation=total / both.clamp(min=1))


def aware(f: Tensor, f_target: Tensor, stats: FeatureStats, old: Tensor, new: Tensor) -> Exchange:
    """Out goes the best active detector of the old value; in comes the target's of the new.

    As in the paper, the best active feature is taken even if its F1 score is 0.
    """
    _check_tensors(
        f=(f, "prompt feature"),
        f_target=(f_target, "prompt feature"),
        f1=(stats.f1, "value feature"),
        old=(old, "prompt"),
        new=(new, "prompt"),
    )
    old_rows, new_rows = stats.get_rows(old), stats.get_rows(new)
    removed, alpha = _select_best_active(f, lambda rows: stats.f1[old_rows[rows]])
    added, beta = _select_best_active(f_target, lambda rows: stats.f1[new_rows[rows]])
    return Exchange(removed, alpha, added, beta)


def blind(f: Tensor, stats: FeatureStats, old: Tensor, new: Tensor) -> Exchange:
    """Steer without the answer: the new value's best feature comes in at its typical strength.

    The edits above read a feature and its coefficient off the counterfactual activation, which
    a supervised edit never sees. This one knows only what a supervised edit knows.
    """
    _check_tensors(f=(f, "prompt feature"), new=(new, "prompt"))
    return aware(f, stats.mean_activation[stats.get_rows(new)], stats, old, new)


def at_random(f: Tensor, f_target: Tensor, seed: int = 0) -> Exchange:
    _check_tensors(f=(f, "prompt feature"), f_target=(f_target, "prompt feature"))
    rng = torch.Generator().manual_seed(seed)

    def draw_scores(rows: slice) -> Tensor:
        return torch.rand(f[rows].shape, generator=rng).to(f.device)

    removed, alpha = _select_best_active(f, draw_scores)
    added, beta = _select_best_active(f_target, draw_scores)
    return Exchange(removed, alpha, added, beta)


# ---- One number from a source (not in the paper) ----


def copy_along(a: Tensor, direction: Tensor, source: Tensor) -> Tensor:
    """Make `a` agree with `source` along one direction for each prompt, and change nothing else.

    An aware edit reads how strong the new value is off `a_target`. This gives any other edit the
    same information: pass its own change, `a_edited - a`, as the direction.
    """
    _check_tensors(
        a=(a, "prompt d"), direction=(direction, "prompt d"), source=(source, "prompt d")
    )
    unit = F.normalize(direction, dim=1)
    return a + ((source - a) * unit).sum(1, keepdim=True) * unit


# ---- Scores ----


def weight(f: Tensor, exchange: Exchange, u: Tensor) -> Tensor:
    """The removed feature's fraction of the reconstruction, (prompt,). All features' sum to 1.

    Features can point against each other, so one weight may be negative or above 1.
    Its mean is the edit's *magnitude*. A prompt with no active feature gets 0 / 0 = NaN, so take
    `.nanmean()`: counting it as 0 would reward an SAE for saying nothing.
    """
    _check_tensors(f=(f, "prompt feature"), u=(u, "feature d"), **_describe_fields(exchange))
    total = f.float() @ u.float()  # the reconstruction, without the SAE's bias
    part = exchange.alpha[:, None] * u[exchange.removed]
    return (part * total).sum(1) / total.square().sum(1)


def distance(a_edited: Tensor, a_target: Tensor) -> Tensor:
    """The mean distance left after an edit: the paper's cheap stand-in for its success."""
    _check_tensors(a_edited=(a_edited, "prompt d"), a_target=(a_target, "prompt d"))
    return (a_edited - a_target).norm(dim=1).mean()


def choose(distances: Tensor, magnitudes: Tensor, magnitude_penalty: float = 0.0) -> int:
    """Which of several SAEs to edit with. The paper takes the least distance, with no penalty."""
    magnitudes = magnitudes.nan_to_num(1.0)  # an SAE that is never active gets no credit
    _check_tensors(distances=(distances, "sae"), magnitudes=(magnitudes, "sae"))
    return int((distances + magnitude_penalty * magnitudes).argmin())


def accuracy(predicted: Tensor, truth: Tensor) -> tuple[float, float, float]:
    """How often the next token after an edit is that after a perfect one, with a 95% interval."""
    _check_tensors(predicted=(predicted, "prompt"), truth=(truth, "prompt"))
    return mean_with_interval(predicted.cpu() == truth.cpu())


def advantage(predicted: Tensor, baseline: Tensor, truth: Tensor) -> tuple[float, float, float]:
    """Accuracy minus a baseline's on the same prompts, with a paired 95% interval.

    Each is (prompt,), or (trial, prompt) if the same prompts were edited at several cross-sections.
    """
    axes = "prompt" if truth.ndim == 1 else "trial prompt"
    _check_tensors(truth=(truth, axes), predicted=(predicted, axes), baseline=(baseline, axes))
    is_correct = (predicted.cpu() == truth.cpu()).float()
    baseline_is_correct = (baseline.cpu() == truth.cpu()).float()
    differences = torch.atleast_2d(is_correct - baseline_is_correct).mean(0)
    return mean_with_interval(differences, bounds=(-1, 1))


def total_variation(p: Tensor, truth: Tensor) -> Tensor:
    """How much probability is on the wrong tokens, from 0 to 1, (prompt,).

    Where many answers are right, this says more than whether the likeliest one matches.
    """
    _check_tensors(p=(p, "prompt token"), truth=(truth, "prompt token"))
    return (p - truth).abs().sum(1) / 2


def mean_with_interval(
    scores: Tensor, bounds: tuple[float, float] = (0, 1)
) -> tuple[float, float, float]:
    """The mean of one score for each prompt, with a 95% interval.

    `bounds` is the range of possible scores, and is extended to include those that occur. The
    interval stays within it, and has a width even if all scores are equal. For scores that are
    0 or 1, it is Wilson's interval.
    """
    _check_tensors(scores=(scores, "prompt"))
    scores = scores.cpu().double()
    mean = scores.mean().item()
    variance = scores.var(correction=0).item()
    c = 1.96**2 / len(scores)

    def compute_margin(room: float) -> float:
        """How far the true mean may lie towards a bound that is `room` away.

        Moving a fraction h / room of the scores to that bound shifts the mean by h, and changes
        the variance. Setting h to 1.96 of the new standard errors gives a quadratic equation.
        """
        if room <= 0:
            return 0.0
        b = c * (room - variance / room)
        return (b + math.sqrt(b**2 + 4 * (1 + c) * c * variance)) / (2 * (1 + c))

    lowest = min(bounds[0], scores.min().item())
    highest = max(bounds[1], scores.max().item())
    return mean, mean - compute_margin(mean - lowest), mean + compute_margin(highest - mean)


def mean_max_cosine(u: Tensor, vectors: Tensor) -> Tensor:
    """Each direction's largest cosine with any of `vectors`, averaged (Figure 3)."""
    _check_tensors(u=(u, "feature d"), vectors=(vectors, "value d"))
    cosines = F.normalize(u.float(), dim=1) @ F.normalize(vectors.float(), dim=1).T
    return cosines.amax(1).mean()


def spearman(x: Tensor, y: Tensor) -> float:
    """Rank correlation (Figure 2). Ties share their mean rank. NaN if either is constant."""
    _check_tensors(x=(x, "sae"), y=(y, "sae"))
    x_ranks, y_ranks = _compute_centred_ranks(x), _compute_centred_ranks(y)
    return float(x_ranks @ y_ranks / (x_ranks.norm() * y_ranks.norm()))


def _compute_centred_ranks(values: Tensor) -> Tensor:
    """How many values lie below each one, minus how many lie above."""
    values = values.cpu().double().contiguous()
    in_order = values.sort().values
    below = torch.searchsorted(in_order, values, side="left")
    above = len(values) - torch.searchsorted(in_order, values, side="right")
    return (below - above).double()


# ---- Checking input ----


def _check_tensors(**tensors: tuple[Tensor, str]) -> None:
    """Each keyword is a tensor and the names of its axes. Axes of one name must be of one size.

    Without this, PyTorch would broadcast a stray axis of size 1, and give wrong numbers.
    """
    sizes: dict[str, int] = {}
    for name, (tensor, axes) in tensors.items():
        axis_names = axes.split()
        expected = [sizes.setdefault(axis, size) for axis, size in zip(axis_names, tensor.shape)]
        if tensor.ndim != len(axis_names) or list(tensor.shape) != expected:
            shape = tuple(tensor.shape)
            raise ValueError(f"{name} must be ({', '.join(axis_names)}) with {sizes}, not {shape}")
        if not tensor.numel():
            raise ValueError(f"{name} is empty")
        if not tensor.sum(dtype=torch.float32).isfinite():  # any NaN or infinity reaches the sum
            raise ValueError(f"{name} is not all finite")


def _describe_fields(exchange: Exchange) -> dict[str, tuple[Tensor, str]]:
    """An exchange's tensors, as `_check_tensors` takes them."""
    return {name: (field, "prompt") for name, field in exchange._asdict().items()}


if __name__ == "__main__":
    words = ["Mary", "Alice", "store"]
    directions = torch.tensor([[1.0, 0], [0, 1], [-0.6, -0.8]])
    code, target_code = torch.tensor([[4.0, 0, 1]]), torch.tensor([[0.0, 3, 1]])
    source, target = code @ directions, target_code @ directions
    print("Three features in two dimensions:", *words)
    print("The activation is 4 Mary + 1 store; its counterfactual is 3 Alice + 1 store.")
    swap = agnostic(source, target, code, target_code, directions)
    print(f"The agnostic edit removes {swap.alpha[0]:g} {words[swap.removed[0]]}", end=" ")
    print(f"and adds {swap.beta[0]:g} {words[swap.added[0]]}.")
    before, after = distance(source, target), distance(apply(source, swap, directions), target)
    print(f"Distance to the counterfactual: {before:.2f} before, {after:.2f} after.")
    print(f"Weight of the removed feature: {weight(code, swap, directions)[0]:.2f}")
