"""Sparse autoencoders (SAEs): write a vector as a sum of a few learned directions.

    trained = train(a)                      # a is (example, d), in any units
    f = trained.encode(a)                   # (example, feature), mostly zeros
    a_hat = trained.decode(f)               # f @ trained.W_dec + trained.b_dec

An SAE learns many more directions than `a` has dimensions, and may use only a few for each
example. A direction is a *feature*, `f` holds the features' coefficients, and a feature is
*active* where its coefficient isn't zero. The variants differ in how they keep `f` sparse.

`train(a)` gives a gated SAE that is made for steering. For another, name the variant and its
sparsity, as in `train(a, "topk", 3)`.

Read the variants first, then `optimize`, the training loop. The rest scales the data, measures,
saves and makes training faster. "The paper" is Makelov (2024), "Sparse Autoencoders Match
Supervised Features for Model Steering on the IOI Task": see its Section 2 and Appendix C. Vectors
here are rows, so our matrices are its matrices transposed.
"""

import copy
import math
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Literal

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

FORMAT = "1"  # of saved files
CHUNK = 1024  # examples at a time, where all at once would need too much memory
VARIANTS: dict[str, type[SAE]] = {}  # every subclass of SAE, by its name in lower case


# ---- The variants (Section 2) ----


class SAE(nn.Module):
    """What all variants share: the encoder's matrix, and the decoder.

        a_hat = f W_dec + b_dec    (Equation 1)

    A variant is a subclass with an `encode` and a `loss`. It may also change the settings below.
    Whatever it learns must be a parameter or a buffer, because nothing else is saved.
    """

    symbol: ClassVar[str] = "λ"  # what `sparsity` is: a penalty's weight "λ", or a count "k"
    sweep: ClassVar[Sequence[float]] = (0.5, 1.0, 2.5, 5.0)  # worth trying on GPT-2's heads
    encoder_start: ClassVar[float] = 0.2  # small, since half of all features start out active
    resamples: ClassVar[bool] = True  # whether training revives dead features: see `resample`
    # Whether to train faster, under torch.vmap: see `Parallel`. Turn it off if `loss` reads values
    # in Python, as `.item()` and `if` do.
    vmaps: ClassVar[bool] = False
    # Whether `loss` also runs the same tensor operations at every step, with no Python state such
    # as a step counter. Then a step can be recorded once and replayed: see `GraphedStep`.
    capturable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """Python calls this whenever a subclass is defined."""
        name = cls.__name__.lower()
        if name in VARIANTS and VARIANTS[name].__module__ == __name__ != cls.__module__:
            raise ValueError(f"there is a {name} already, and saved files go by that name")
        VARIANTS[name] = cls
        # These two are not inherited, since the loss may be new.
        cls.vmaps = vars(cls).get("vmaps", False)
        cls.capturable = vars(cls).get("capturable", False)

    def __init__(self, d: int, n_features: int, sparsity: float) -> None:
        super().__init__()
        self.sparsity = sparsity
        self.takes_raw_input = True  # until `train` puts a scaling in front of it
        self.W_enc = nn.Parameter(torch.empty(d, n_features))
        self.W_dec = nn.Parameter(torch.empty(n_features, d))
        self.b_dec = nn.Parameter(torch.zeros(d))
        self.start()

    @torch.no_grad()
    def start(self, rng: torch.Generator | None = None) -> None:
        """Give each feature a random direction of length 1, to both read and write along."""
        directions = F.normalize(torch.randn(self.W_dec.shape, generator=rng), dim=-1)
        self.W_dec.copy_(directions)
        self.W_enc.copy_(self.encoder_start * directions.T)

    @classmethod
    def default_sparsity(cls, d: int) -> float:
        return cls.sweep[len(cls.sweep) // 2]

    def encode(self, a: Tensor) -> Tensor:
        """(..., d) -> (..., feature)"""
        raise NotImplementedError(f"{type(self).__name__} needs an `encode` method")

    def decode(self, f: Tensor) -> Tensor:
        """(..., feature) -> (..., d)"""
        return f @ self.W_dec + self.b_dec

    def forward(self, a: Tensor) -> Tensor:
        return self.decode(self.encode(a))

    def loss(self, a: Tensor) -> Tensor:
        """One number for a batch (example, d): the mean over its examples."""
        raise NotImplementedError(f"{type(self).__name__} needs a `loss` method")


def squared_error(a: Tensor, a_hat: Tensor) -> Tensor:
    """|a - a_hat|², averaged over examples."""
    return (a - a_hat).square().sum(-1).mean()


class Vanilla(SAE):
    """Bricken et al. (2023).

        f    = ReLU((a - b_dec) W_enc + b_enc)
        loss = |a - a_hat|² + λ Σ f

    The penalty is the L1 norm of f. It pushes most coefficients to zero, but it also shrinks
    those that remain. The other variants are three ways to avoid that.
    """

    vmaps = True
    capturable = True

    def __init__(self, d: int, n_features: int, sparsity: float) -> None:
        super().__init__(d, n_features, sparsity)
        self.b_enc = nn.Parameter(torch.zeros(n_features))

    def encode(self, a: Tensor) -> Tensor:
        return F.relu((a - self.b_dec) @ self.W_enc + self.b_enc)

    def loss(self, a: Tensor) -> Tensor:
        f = self.encode(a)
        return squared_error(a, self.decode(f)) + self.sparsity * f.sum(-1).mean()


class Gated(SAE):
    """Rajamanoharan et al. (2024a). A gate says whether a feature is active, a magnitude how much.

        pre       = (a - b_dec) W_enc
        gate      = ReLU(pre + b_gate)
        magnitude = ReLU(pre · exp(r_mag) + b_mag)
        f         = magnitude where gate > 0, else 0
        loss      = |a - a_hat|² + λ Σ gate + |a - (gate W_dec + b_dec)|²

    Only the gate is penalised, so f doesn't shrink. But "gate > 0" has no gradient, so the first
    term can't tell a gate to open, and the penalty alone would shut them all. Hence the last,
    auxiliary, term: the gates must reconstruct `a` too, through a decoder that they can't change.
    """

    vmaps = True
    capturable = True

    def __init__(self, d: int, n_features: int, sparsity: float) -> None:
        super().__init__(d, n_features, sparsity)
        self.b_gate = nn.Parameter(torch.zeros(n_features))
        self.b_mag = nn.Parameter(torch.zeros(n_features))
        self.r_mag = nn.Parameter(torch.zeros(n_features))

    def gate_and_f(self, a: Tensor) -> tuple[Tensor, Tensor]:
        pre = (a - self.b_dec) @ self.W_enc
        gate = F.relu(pre + self.b_gate)
        magnitude = F.relu(pre * self.r_mag.exp() + self.b_mag)
        is_open = gate.detach().sign()  # 1 or 0
        return gate, is_open * magnitude

    def encode(self, a: Tensor) -> Tensor:
        _, f = self.gate_and_f(a)
        return f

    def loss(self, a: Tensor) -> Tensor:
        gate, f = self.gate_and_f(a)
        error = squared_error(a, self.decode(f))
        penalty = self.sparsity * gate.sum(-1).mean()
        auxiliary = squared_error(a, gate @ self.W_dec.detach() + self.b_dec.detach())
        return error + penalty + auxiliary


class TopK(SAE):
    """Gao et al. (2024). Keep the k largest coefficients, and no penalty is needed.

        f    = ReLU(TopK((a - b_dec) W_enc))
        loss = |a - a_hat|²

    Makelov (2024) has no ReLU here. We add one, so that f is never negative, as in the others.
    """

    symbol = "k"
    sweep = (3,)  # the paper also trains k = 6, 12 and 24, but never edits with them
    encoder_start = 1.0
    resamples = False
    vmaps = True
    capturable = True

    @classmethod
    def default_sparsity(cls, d: int) -> float:
        return max(3, d // 24)  # a wider vector holds more at once

    def encode(self, a: Tensor) -> Tensor:
        pre = (a - self.b_dec) @ self.W_enc
        k = int(self.sparsity)
        if can_fuse_topk(pre, k):  # the same result, faster
            return F.relu(pre) * mask_largest(pre.detach(), k)
        largest = pre.topk(k, sorted=False)
        return torch.zeros_like(pre).scatter(-1, largest.indices, F.relu(largest.values))

    def loss(self, a: Tensor) -> Tensor:
        return squared_error(a, self.decode(self.encode(a)))


class JumpReLU(SAE):
    """Rajamanoharan et al. (2024b). Each feature learns a threshold. Makelov (2024) lacks this one.

        pre  = ReLU((a - b_dec) W_enc + b_enc)
        step = 1 where pre > threshold, else 0
        f    = pre · step
        loss = |a - a_hat|² + λ Σ step

    The penalty counts active features, so nothing shrinks. A step has no gradient, so training
    treats it as a ramp: a "straight-through estimator". Here the penalty also trains the encoder,
    since on wide activations the threshold alone rises too slowly to make f sparse.
    """

    sweep = (0.05, 0.1, 0.2, 0.4)
    resamples = False
    vmaps = True
    capturable = True
    ramp_width = 4.0  # on a narrow ramp, the penalty kills every feature at the start

    def __init__(self, d: int, n_features: int, sparsity: float) -> None:
        super().__init__(d, n_features, sparsity)
        self.b_enc = nn.Parameter(torch.zeros(n_features))
        self.log_threshold = nn.Parameter(torch.full((n_features,), math.log(0.3)))

    def compute_step(self, pre: Tensor) -> Tensor:
        above = pre - self.log_threshold.exp()
        ramp = F.hardtanh(above / self.ramp_width, -0.5, 0.5)
        return (above > 0) + (ramp - ramp.detach())  # adds zero, but with the ramp's gradient

    def compute_pre_and_f(self, a: Tensor) -> tuple[Tensor, Tensor]:
        pre = F.relu((a - self.b_dec) @ self.W_enc + self.b_enc)
        return pre, pre * self.compute_step(pre.detach())

    def encode(self, a: Tensor) -> Tensor:
        _, f = self.compute_pre_and_f(a)
        return f

    def loss(self, a: Tensor) -> Tensor:
        pre, f = self.compute_pre_and_f(a)
        penalty = self.sparsity * self.compute_step(pre).sum(-1).mean()
        return squared_error(a, self.decode(f)) + penalty


# ---- The training loop (Appendix C) ----


@dataclass(frozen=True)
class Recipe:
    """How to train. `train` takes any of these as a keyword."""

    steps: int = 1000
    batch_size: int = 128
    learning_rate: float | None = None  # by default, see `get_learning_rate`
    betas: tuple[float, float] = (0.9, 0.99)  # Adam's
    warmup: float = 0.05  # a fraction of the steps
    resample_at: Sequence[float] = (0.25, 0.5)  # fractions of the steps
    b_dec_start: Literal["mean", "zero"] = "mean"
    whitening: float = 0.0  # from 0 to 1: see `compute_whitening`
    checkpoints: Sequence[int] = ()  # after each of these steps, keep a copy of the SAE
    seed: int = 0
    bf16: bool | None = None  # for matrix products; by default, where the hardware has it
    compile: bool | None = None  # with torch.compile; by default, long schedules on a GPU
    progress: Callable[[int], Any] | None = None  # called after each step with the number of SAEs

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "learning_rate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive, not {value}")
        for name, fractions in {"warmup": [self.warmup], "resample_at": self.resample_at}.items():
            if not all(0 <= fraction < 1 for fraction in fractions):
                raise ValueError(
                    f"{name} is measured in fractions of the steps, from 0 to below 1, "
                    f"not {getattr(self, name)}"
                )
        if any(step not in range(1, self.steps + 1) for step in self.checkpoints):
            raise ValueError(f"checkpoints are steps from 1 to {self.steps}: {self.checkpoints}")
        if not 0 <= self.whitening <= 1:
            raise ValueError(f"whitening must be from 0 to 1, not {self.whitening}")
        if self.b_dec_start not in ("mean", "zero"):
            raise ValueError(f"b_dec_start must be 'mean' or 'zero', not {self.b_dec_start!r}")


def optimize(model: SAE | Parallel, x: Tensor, recipe: Recipe, rngs: list) -> Iterator[int]:
    """Train on x (example, d), and yield the number of steps taken after each one.

    `model` is an SAE, or several that act as one. `rngs` has a generator for each, to resample.
    """
    learning_rate = torch.zeros((), device=x.device)  # a tensor, which Adam reads at each step
    adam = torch.optim.Adam(model.parameters(), learning_rate, recipe.betas, fused=True)
    bf16 = has_fast_bf16(x.device) if recipe.bf16 is None else recipe.bf16
    resample_at = recipe.resample_at if model.resamples else ()
    resample_steps = [max(1, round(fraction * recipe.steps)) for fraction in resample_at]
    fuse = select_compiler(model, recipe)  # makes a function faster, or returns it as it is

    @fuse
    def compute_loss(indices: Tensor) -> Tensor:
        batch = x.index_select(-2, indices)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            return model.loss(batch)

    @replay_on_gpu(model, adam)
    def take_step(indices: Tensor) -> None:
        adam.zero_grad()
        compute_loss(indices).backward()
        # Decoder rows must keep length 1, or an SAE could evade its penalty with long rows and
        # tiny coefficients.
        fuse(remove_radial_gradient)(model.W_dec.grad, model.W_dec.detach())
        adam.step()
        fuse(normalize_rows)(model.W_dec.detach())

    batches = shuffle_indices(x.shape[-2], recipe.batch_size, recipe.seed, x.device)
    for step in range(recipe.steps):
        if step in resample_steps:
            resample_and_reset_optimizer(model, x, adam, rngs)
        learning_rate.fill_(get_learning_rate(step, recipe, x.shape[-1], resample_steps))
        take_step(next(batches))
        yield step + 1


def remove_radial_gradient(gradient: Tensor, W_dec: Tensor) -> None:
    """Project out the part of each row's gradient that would change its length."""
    gradient -= (gradient * W_dec).sum(-1, keepdim=True) * W_dec


def normalize_rows(W_dec: Tensor) -> None:
    W_dec /= W_dec.norm(dim=-1, keepdim=True)


def shuffle_indices(n: int, batch_size: int, seed: int, device: torch.device) -> Iterator[Tensor]:
    """Batches of indices below n, epoch after epoch. An epoch's incomplete batch is dropped."""
    rng = torch.Generator().manual_seed(seed)
    batch_count = max(1, n // batch_size)
    while True:
        order = torch.randperm(n, generator=rng).to(device)
        yield from order.split(batch_size)[:batch_count]


def get_learning_rate(step: int, recipe: Recipe, d: int, resample_steps: Sequence[int]) -> float:
    # Adam moves each weight by about the learning rate, and a feature adds up d weights. So by
    # default, wider activations get a lower rate.
    peak = recipe.learning_rate or min(0.02, 1.28 / d)
    # 1) Warm up from zero.
    factor = min(1, (step + 1) / max(1, recipe.warmup * recipe.steps))
    # 2) After each resampling, climb back from a tenth over 5% of the steps.
    for resampled in resample_steps:
        if step >= resampled:
            factor = min(factor, 0.1 + 0.9 * (step - resampled) / (0.05 * recipe.steps))
    # 3) Decay to zero over the last quarter.
    factor = min(factor, (recipe.steps - step) / (0.25 * recipe.steps))
    return peak * factor


@torch.no_grad()
def resample(sae: SAE, x: Tensor, rng: torch.Generator) -> None:
    """Revive dead features, by pointing them at examples that are badly reconstructed.

    A feature that is active on no example gets no gradient, so it would stay dead for good.
    """
    n_features, d = sae.W_dec.shape
    alive = torch.zeros(n_features, dtype=torch.bool, device=x.device)
    errors = []
    for chunk in x.split(CHUNK):
        f = sae.encode(chunk)
        alive |= f.abs().amax(0) > 0
        errors.append((chunk - sae.decode(f)).square().sum(-1))
    if alive.all():
        return
    dead = ~alive

    probabilities = torch.cat(errors).cpu().double().square() + 1e-30  # as in Bricken et al. (2023)
    examples = probabilities.multinomial(int(dead.sum()), replacement=True, generator=rng)
    directions = F.normalize(x[examples] - sae.b_dec, dim=-1)  # (dead feature, d)
    encoder_norms = sae.W_enc.norm(dim=0)
    mean_norm = encoder_norms[alive].mean() if alive.any() else encoder_norms.mean()
    sae.W_dec[dead] = directions
    sae.W_enc[:, dead] = 0.2 * mean_norm * directions.T  # small, to leave the others intact

    # Whatever else the variant keeps for each feature, such as a bias, is initialised again.
    initial = type(sae)(d, n_features, sae.sparsity).to(x.device)
    for name, parameter in sae.named_parameters():
        if parameter.shape == (n_features,) and name != "b_dec":
            parameter[dead] = initial.get_parameter(name)[dead]


def resample_and_reset_optimizer(
    model: SAE | Parallel, x: Tensor, adam: torch.optim.Adam, rngs: list[torch.Generator]
) -> None:
    """Resample, and reset Adam's moments for the weights that were replaced."""
    before = {parameter: parameter.detach().clone() for parameter in adam.state}
    if isinstance(model, Parallel):
        for sae, x_i, rng in zip(model.saes, x, rngs):
            resample(sae, x_i, rng)
    else:
        resample(model, x, rngs[0])
    for parameter, state in adam.state.items():
        replaced = parameter != before[parameter]
        state["exp_avg"][replaced] = 0
        state["exp_avg_sq"][replaced] = 0


def clone_sae(sae: SAE) -> SAE:
    """A copy with only its own weights, even if they are rows of a stack."""
    clones: dict[int, Any] = {id(buffer): buffer.clone() for buffer in sae.buffers()}
    clones |= {id(weight): nn.Parameter(weight.detach().clone()) for weight in sae.parameters()}
    return copy.deepcopy(sae, clones)


# ---- From raw activations to a trained SAE ----
# A given λ or learning rate only suits data of a given size. So an SAE is trained on
# x = (a - origin) @ basis * scale, whose mean length is sqrt(d), and is then wrapped in `Trained`.


class Trained(nn.Module):
    """An SAE with its scaling, which takes and returns activations in their own units.

    `inner` is the SAE as it was trained, and does the encoding. The decoder is converted once, so
    a change to `W_dec` takes effect, as in `trained.W_dec[i] = 0`.
    """

    origin: Tensor  # (d,)
    basis: Tensor  # (d, d), the identity unless `train` whitens or is given coordinates
    scale: Tensor  # ()
    inverse: Tensor  # (d, d), of basis * scale
    W_dec: Tensor  # (feature, d). A row has length 1 in x's units, not in a's.
    b_dec: Tensor  # (d,)

    def __init__(
        self, inner: SAE, origin: Tensor, basis: Tensor, scale: Tensor, limit: float = math.inf
    ) -> None:
        super().__init__()
        self.inner = inner.eval().requires_grad_(False)
        inner.takes_raw_input = False
        self.variant = type(inner).__name__.lower()
        self.sparsity = inner.sparsity
        self.limit = limit  # the greatest length of x in training, if x was clipped
        self.checkpoints: dict[int, Trained] = {}  # by training step
        self.register_buffer("origin", origin.clone())
        self.register_buffer("basis", basis.clone())
        self.register_buffer("scale", scale.clone())
        self.register_buffer("inverse", basis.inverse() / scale)
        self.register_buffer("W_dec", inner.W_dec @ self.inverse)
        self.register_buffer("b_dec", inner.b_dec @ self.inverse + origin)

    def encode(self, a: Tensor) -> Tensor:
        if a.shape[-1:] != self.origin.shape:
            raise ValueError(f"expected shape (..., {len(self.origin)}), not {tuple(a.shape)}")
        x = (a.to(self.origin) - self.origin) @ self.basis * self.scale
        if self.limit == math.inf:
            return self.inner.encode(x)
        factor = compute_clip_factor(x, self.limit)  # clip a huge row, and enlarge its f to match
        return self.inner.encode(x / factor) * factor

    def decode(self, f: Tensor) -> Tensor:
        return f.to(self.W_dec) @ self.W_dec + self.b_dec

    def forward(self, a: Tensor) -> Tensor:
        return self.decode(self.encode(a))


class Stack(nn.ModuleList):
    """A list of trained SAEs of one variant and size, as `train` returns and a file holds."""

    __iter__: Callable[..., Iterator[Trained]]  # for type checkers
    __getitem__: Callable[..., Any]

    @property
    def sparsity(self) -> Tensor:
        return torch.tensor([float(trained.sparsity) for trained in self])

    def encode(self, a: Tensor) -> Tensor:
        """Every SAE encodes all of `a`: (..., d) -> (sae, ..., feature)."""
        return torch.stack([trained.encode(a) for trained in self])


def scale_data(
    a: Tensor, origin: Tensor, basis: Tensor, centre: bool, whitening: float
) -> tuple[Tensor, dict]:
    """The training data x for one SAE, and the arguments with which `Trained` makes x from a."""
    if not a.isfinite().all():
        raise ValueError("the activations are not all finite")
    if centre:  # A large mean would otherwise count as size, and leave the variation tiny.
        origin = a.median(0).values
    x = (a - origin) @ basis
    if not x.any():
        raise ValueError("the activations are all zero, or all the same")
    if whitening:
        basis = basis @ compute_whitening(x, whitening)
        x = (a - origin) @ basis
    lengths = x.norm(dim=-1)
    limit = math.inf
    if centre:  # A few huge rows, as first tokens give, would be most of the loss: clip them.
        limit = 3 * lengths[lengths > 0].quantile(0.8).item()
        x = x / compute_clip_factor(x, limit)
    scale = math.sqrt(x.shape[-1]) / x.norm(dim=-1).mean()
    limit = (limit * scale).item()
    return x * scale, {"origin": origin, "basis": basis, "scale": scale, "limit": limit}


def compute_whitening(x: Tensor, strength: float) -> Tensor:
    """A matrix (d, d) that makes the variances along x's principal axes more alike.

    Otherwise the axes with most variance dominate the loss, and an attribute that lies along the
    others gets no feature of its own. At strength 1, all but the smallest variances become equal.
    """
    directions = F.normalize(x, dim=-1).cpu()  # so that a huge row counts as much as any other
    variances, axes = torch.linalg.eigh(directions.T @ directions / len(x))
    floor = 0.05 / x.shape[-1]  # about 5% of the mean variance, so as not to amplify noise
    factors = (variances + floor) ** (-strength / 2)
    # Rotate back, too. Adam scales each coordinate on its own, and does worse on principal axes.
    return ((axes * factors) @ axes.T).to(x.device)


def compute_clip_factor(x: Tensor, limit: float) -> Tensor:
    """Each row's length over the limit, or 1 if it is within it."""
    return (x.norm(dim=-1, keepdim=True) / limit).clamp(min=1)


def build_sae(variant: str, d: int, n_features: int, sparsity: float) -> SAE:
    """An untrained SAE, after validating its settings."""
    if variant not in VARIANTS:
        raise ValueError(f"unknown variant {variant!r}: choose from {', '.join(VARIANTS)}")
    if n_features < 1:
        raise ValueError(f"features must be positive, not {n_features}")
    validate_sparsity(variant, n_features, sparsity)
    is_count = VARIANTS[variant].symbol == "k"
    sae = VARIANTS[variant](d, n_features, int(sparsity) if is_count else sparsity)
    validate_tensor_names(sae)
    return sae


def validate_sparsity(variant: str, n_features: int, sparsity: float) -> None:
    if VARIANTS[variant].symbol != "k":
        if not 0 <= sparsity < math.inf:
            raise ValueError(f"the penalty must be 0 or more, not {sparsity:g}")
    elif sparsity > n_features:
        raise ValueError(f"k = {sparsity:g} is above the {n_features} features")
    elif sparsity < 1 or sparsity % 1:
        raise ValueError(f"k must be a positive integer, not {sparsity:g}")


def get_steering_recipe(d: int) -> tuple[str, float, dict[str, Any]]:
    """The default variant, λ and options, which were tuned for edits that exchange one feature.

    An attribute that is split over several active features survives such an edit. So in a head,
    this recipe leaves one or two active, each a large part of its vector. An attribute is too small
    a part of the residual stream for that: there, more are active, and an edit exchanges several.
    """
    if d <= 256:  # a head
        penalty = 6.5 * min(1, math.sqrt(d / 64))  # coefficients are smaller in few dimensions
        whitening = 0.4
    else:
        penalty = 1.0
        whitening = 0.0
    options = {
        "learning_rate": 0.035 * min(1, 64 / d),
        "betas": (0.5, 0.95),
        "whitening": whitening,
    }
    return "gated", penalty, options


@torch.inference_mode(False)  # so that it works inside a caller's inference_mode or no_grad
@torch.enable_grad()
def train(
    a: Tensor,
    variant: str | None = None,
    sparsity: float | Sequence[float] | None = None,
    *,
    features: int | None = None,
    names: Sequence[str] | None = None,
    coordinates: tuple[Tensor, Tensor] | None = None,
    centre: bool = True,
    **options: Any,
) -> Any:
    """Train an SAE on a (example, d), on a's device. `options` are the fields of `Recipe`.

    With no variant, see `get_steering_recipe`. Several sparsities, or several sets of data
    (sae, example, d), give a `Stack` of SAEs.

    features     how many; by default 8 d, and with no variant, at most one for each example
    names        one for each SAE. With the seed, it decides that SAE's random numbers.
    coordinates  an origin (d,) and a basis (d, d) to train in, or one of each for each SAE
    centre       whether to centre the data and clip its few huge rows. The paper does neither.
    """
    if a.ndim not in (2, 3) or not a.numel():
        raise ValueError(f"a must be (example, d) or (sae, example, d), not {tuple(a.shape)}")
    example_count, d = a.shape[-2:]
    if features is None:
        features = 8 * d if variant else min(8 * d, example_count)
    if variant is None:
        variant, steering_sparsity, steering_options = get_steering_recipe(d)
        sparsity = steering_sparsity if sparsity is None else sparsity
        options = steering_options | options
    recipe = Recipe(**options)
    if sparsity is None:
        sparsity = VARIANTS.get(variant, SAE).default_sparsity(d)
    sparsities = torch.as_tensor(sparsity, dtype=torch.float64)
    if a.ndim == 3 and names is None and sparsities.ndim == 0:
        raise ValueError(
            f"a is {tuple(a.shape)}. For one SAE on every token, pass a.flatten(0, 1). "
            f"For {len(a)} SAEs, each on its own data, pass their `names`"
        )
    jobs = build_jobs(a, variant, sparsities, features, names, coordinates, recipe.seed)

    with torch.autocast(a.device.type, enabled=False):  # `bf16` decides, not a caller's autocast
        if VARIANTS[variant].vmaps and len({job.sae.sparsity for job in jobs}) == 1:
            results = train_together(jobs, centre, recipe)
        else:
            results = [train_together([job], centre, recipe)[0] for job in jobs]
    return results[0] if a.ndim == 2 and sparsities.ndim == 0 else Stack(results)


def build_jobs(
    a: Tensor,
    variant: str,
    sparsities: Tensor,
    features: int,
    names: Sequence[str] | None,
    coordinates: tuple[Tensor, Tensor] | None,
    seed: int,
) -> list[Job]:
    """A job for each SAE that the arguments of `train` describe."""
    count = len(a) if a.ndim == 3 else sparsities.numel()
    d = a.shape[-1]
    origin, basis = coordinates or (torch.zeros(d), torch.eye(d))
    names = [""] * count if names is None else names
    if isinstance(names, str) or len(names) != count or not count:
        raise ValueError(f"a stack of {count} SAEs needs a list of as many names")

    jobs = []
    for name, a_i, sparsity_i, origin_i, basis_i in zip(
        names,
        expand_to_stack("a", a.detach().float(), count, a.shape[-2:]),
        expand_to_stack("sparsity", sparsities, count, ()).tolist(),
        expand_to_stack("the origin", origin.float().to(a.device), count, (d,)),
        expand_to_stack("the basis", basis.float().to(a.device), count, (d, d)),
    ):
        sae = build_sae(variant, d, features, sparsity_i)
        seed_i = zlib.crc32(f"{seed} {name} {variant} {sparsity_i}".encode())
        jobs.append(Job(sae, a_i, origin_i, basis_i, torch.Generator().manual_seed(seed_i)))
    return jobs


def expand_to_stack(name: str, value: Tensor, count: int, shape: Sequence[int]) -> Tensor:
    """`value` with a first axis of `count` SAEs. Without such an axis, they all share it."""
    if value.shape not in (tuple(shape), (count, *shape)):
        raise ValueError(f"for a stack of {count} SAEs, {name} can't be {tuple(value.shape)}")
    return value.expand((count, *shape))


@dataclass(frozen=True)
class Job:
    """An untrained SAE, with its own data and random number generator."""

    sae: SAE
    a: Tensor
    origin: Tensor
    basis: Tensor
    rng: torch.Generator


class TrainingDivergedError(FloatingPointError):
    """The loss has exploded."""


def train_together(jobs: Sequence[Job], centre: bool, recipe: Recipe) -> list[Trained]:
    """Scale the data, initialise the SAEs, and run `optimize`, checking for divergence."""
    data, scalings = [], []
    for job in jobs:
        x, scaling = scale_data(job.a, job.origin, job.basis, centre, recipe.whitening)
        job.sae.start(job.rng)
        job.sae.to(x.device)
        if recipe.b_dec_start == "mean":
            job.sae.b_dec.detach().copy_(x.mean(0))
        data.append(x)
        scalings.append(scaling)
    model: SAE | Parallel = jobs[0].sae
    x = data[0]
    if jobs[0].sae.vmaps:
        model, x = Parallel([job.sae for job in jobs]), torch.stack(data)

    def take_snapshot() -> list[Trained]:
        return [Trained(clone_sae(job.sae), **scaling) for job, scaling in zip(jobs, scalings)]

    probe = x[..., : recipe.batch_size, :]  # the same examples every time, so losses compare
    loss_limit = 100 * (model.loss(probe).item() + 1)
    checkpoints = {}
    for step in optimize(model, x, recipe, [job.rng for job in jobs]):
        if step % 250 == 0 or step == recipe.steps:
            # Reviving many features at once sends the loss far up for a while. So until the last
            # step, only infinity and NaN count as divergence.
            limit = loss_limit if step == recipe.steps else math.inf
            if not model.loss(probe) < limit:  # also true of NaN
                raise TrainingDivergedError(
                    f"training diverged by step {step}: lower the learning rate"
                )
        if step in recipe.checkpoints:
            checkpoints[step] = take_snapshot()
        if recipe.progress:
            recipe.progress(len(jobs))

    results = take_snapshot()
    for i, trained in enumerate(results):
        trained.checkpoints = {step: snapshot[i] for step, snapshot in checkpoints.items()}
    return results


# ---- Measuring ----


@torch.no_grad()
def measure(sae: Any, a: Tensor, f: Tensor | None = None, basis: Tensor | None = None) -> dict:
    """The usual measures of one SAE on a (example, d). Pass `f` if you have it already.

    l0     the mean number of active features
    error  the fraction of the variance of `a` (or of `a @ basis`) that the reconstruction loses.
           A few huge rows can be most of that variance: leave them out to judge the rest.
    dead   the fraction of features that are never active
    empty  the fraction of examples with no active feature
    """
    if isinstance(sae, Stack):
        raise ValueError("this is a stack: measure one of its SAEs, such as stack[0]")
    if a.ndim != 2 or not len(a) or (f is not None and f.shape[:-1] != a.shape[:-1]):
        raise ValueError(f"a must be (example, d), with a row of f for each: {tuple(a.shape)}")
    counts, peaks, residuals = [], [], []
    for start in range(0, len(a), CHUNK):
        rows = slice(start, start + CHUNK)
        f_chunk = sae.encode(a[rows]) if f is None else f[rows]
        active = f_chunk.sign().abs_()  # 1 or 0
        counts.append(active.sum(-1, dtype=torch.float32))
        peaks.append(active.amax(0))
        residuals.append(a[rows] - sae.decode(f_chunk).to(a))
    count, residual, a = torch.cat(counts), torch.cat(residuals).float(), a.float()
    if basis is not None:
        residual, a = residual @ basis, a @ basis
    return {
        "l0": count.mean(),
        "error": residual.square().sum() / (a - a.mean(0)).square().sum(),
        "dead": (torch.stack(peaks).amax(0) == 0).float().mean(),
        "empty": (count == 0).float().mean(),
    }


# ---- Saving and loading ----


def serialize_sae(saved: SAE | Trained | Stack) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of a file. A stack's tensors have one more axis, in front."""
    if isinstance(saved, Stack):
        files = [serialize_sae(trained) for trained in saved]
        first, metadata = files[0]
        if any(other != metadata for _, other in files):
            raise ValueError("a stack's SAEs must be of one variant")
        return {name: torch.stack([file[name] for file, _ in files]) for name in first}, metadata
    if isinstance(saved, SAE):
        if not saved.takes_raw_input:
            raise ValueError("this SAE needs its scaling: save what `train` returned")
        identity = torch.eye(len(saved.b_dec)).to(saved.b_dec)
        origin = torch.zeros_like(saved.b_dec)
        saved = Trained(clone_sae(saved), origin, identity, scale=identity.new_ones(()))

    tensors = collect_tensors(saved)
    validate_round_trip(saved, deserialize_sae(saved.variant, tensors))
    for step, checkpoint in saved.checkpoints.items():
        tensors |= {f"{step}/{name}": w for name, w in collect_tensors(checkpoint).items()}
    return tensors, {"format": FORMAT, "variant": saved.variant}


def collect_tensors(trained: Trained) -> dict[str, Tensor]:
    validate_tensor_names(trained.inner)
    weights = trained.inner.state_dict()
    change = trained.W_dec - weights["W_dec"] @ trained.inverse  # zero, unless a user wrote to it
    weights["W_dec"] = weights["W_dec"] + change @ trained.basis * trained.scale
    weights |= {"origin": trained.origin, "basis": trained.basis, "scale": trained.scale}
    tensors = {name: torch.atleast_2d(w).cpu().contiguous() for name, w in weights.items()}
    tensors["sparsity"] = torch.tensor(float(trained.sparsity))
    if trained.limit < math.inf:
        tensors["limit"] = torch.tensor(trained.limit)
    return tensors


def validate_tensor_names(sae: SAE) -> None:
    for name in sae.state_dict():
        if name in ("origin", "basis", "scale", "sparsity", "limit") or name.startswith("curve_"):
            raise ValueError(f"SAE files reserve the name {name!r}: rename it in {type(sae)}")


def validate_round_trip(trained: Trained, restored: Trained) -> None:
    """Refuse to save an SAE that would load as another function."""
    restored.to(trained.W_dec)
    tolerance = max(torch.finfo(trained.b_dec.dtype).eps ** 0.5, 1e-4)  # of rounding
    if (restored.b_dec - trained.b_dec).norm() > tolerance * trained.b_dec.norm():
        raise ValueError("a change to b_dec can't be saved, since the encoder shares it")
    x = torch.randn(256, len(trained.b_dec), generator=torch.Generator().manual_seed(0))
    x = x.to(trained.W_dec)
    if not torch.allclose(restored.inner.encode(x), trained.inner.encode(x), atol=tolerance):
        attributes = vars(trained.inner).keys() | dict(trained.inner.named_buffers()).keys()
        unsaved = attributes - vars(SAE(1, 1, 0)).keys() - trained.inner.state_dict().keys()
        raise ValueError(
            f"this {trained.variant} SAE would load as another function. Only parameters and "
            f"buffers are saved, so register these: {', '.join(sorted(unsaved))}"
        )


def save(saved: SAE | Trained | Stack, path: str | PathLike) -> None:
    """Write a temporary file and rename it, so that a failed write leaves `path` intact."""
    data = safetensors.torch.save(*serialize_sae(saved))
    with TemporaryDirectory(dir=Path(path).parent) as directory:
        temp_path = Path(directory, "sae")
        temp_path.write_bytes(data)
        temp_path.replace(path)


def load(path: str | PathLike, checkpoints: bool = True) -> Any:
    """The saved SAE or stack, on the CPU, in fp32, and ready for raw activations.

    With `checkpoints=False`, it skips the checkpoints, whose tensors have names like "250/W_dec".
    """
    with safetensors.safe_open(path, "pt", backend="pread") as file:  # read it, and don't map it
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT or "variant" not in metadata:
            raise ValueError(f"{path} is not an SAE saved in format {FORMAT}")
        names = [name for name in file.keys() if checkpoints or "/" not in name]
        tensors = {name: file.get_tensor(name) for name in names}
    variant = metadata["variant"]
    if variant not in VARIANTS:
        raise ValueError(f"{path} holds a {variant} SAE: import the class of that name first")
    return deserialize_sae(variant, tensors)


def deserialize_sae(variant: str, tensors: dict[str, Tensor], prefix: str = "") -> Any:
    """An SAE or stack from a file's tensors. Those of a checkpoint have a prefix, as in "250/"."""
    if tensors["sparsity"].ndim == 1:
        # A stack's file may also hold training curves, which belong to no one SAE.
        stacked = {name: w for name, w in tensors.items() if not name.startswith("curve_")}
        rows = [dict(zip(stacked, row)) for row in zip(*stacked.values())]
        return Stack([deserialize_sae(variant, row) for row in rows])

    n_features, d = tensors["W_dec"].shape
    sparsity = float(f"{tensors['sparsity'].item():.7g}")  # 0.35, not fp32's 0.3499999940
    inner = build_sae(variant, d, n_features, sparsity)
    shapes = {name: weight.shape for name, weight in inner.state_dict().items()}
    inner.load_state_dict({name: tensors[prefix + name].view(shapes[name]) for name in shapes})
    origin, basis, scale = (tensors[prefix + name].float() for name in ("origin", "basis", "scale"))
    limit = float(tensors.get("limit", math.inf))
    trained = Trained(inner, origin[0], basis, scale[0, 0], limit)
    if not prefix:
        for step in sorted({int(name.split("/")[0]) for name in tensors if "/" in name}):
            trained.checkpoints[step] = deserialize_sae(variant, tensors, f"{step}/")
    return trained


# ---- Speed. Nothing here changes what a step computes, so skip it on a first reading. ----

type Step = Callable[[Tensor], None]  # one training step, given its batch's indices
COMPILE_STEPS = 20_000  # from this many steps on, compiling saves more time than it takes


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Parallel:
    """SAEs of one variant and sparsity, each with its own data, as one model for `optimize`.

    A step of one small SAE is mostly overhead, and leaves a GPU idle. So stack their weights
    along a new first axis, and let torch.vmap run the loss along it. The SAEs share nothing, so
    each learns as it would alone.
    """

    def __init__(self, saes: Sequence[SAE]) -> None:
        self.saes = saes
        self.stacked, self.buffers = torch.func.stack_module_state(list(saes))  # name -> (sae, ...)
        for i, sae in enumerate(saes):
            # Each SAE takes its row of the stack as its weights, so training the stack trains it.
            rows = {
                name: stack.detach()[i] for name, stack in (self.stacked | self.buffers).items()
            }
            sae.load_state_dict(rows, strict=False, assign=True)
        self.W_dec = self.stacked["W_dec"]
        self.resamples = saes[0].resamples
        self.capturable = saes[0].capturable
        self.template: Any = clone_sae(saes[0])
        # functional_call can only call `forward`
        self.template.forward = self.template.loss  # type: ignore[method-assign]
        if self.capturable and self.template.symbol != "k":
            # As a tensor, another λ needs no new compilation.
            sparsity: Any = torch.tensor(saes[0].sparsity, device=self.W_dec.device)
            self.template.sparsity = sparsity

    def parameters(self) -> list[Tensor]:
        return list(self.stacked.values())

    def loss(self, x: Tensor) -> Tensor:
        """The sum of the SAEs' losses, on x (sae, example, d)."""
        weights = dict(self.stacked)
        if torch.is_autocast_enabled(x.device.type):
            # One fp32 bias would turn every (example, feature) tensor after it back into fp32.
            for name in weights.keys() - {"b_dec"}:
                weights[name] = weights[name].bfloat16()

        def compute_loss_i(weights_i: dict[str, Tensor], batch: Tensor) -> Tensor:
            return torch.func.functional_call(self.template, weights_i, batch)

        return torch.vmap(compute_loss_i)(weights | self.buffers, x).sum()


def select_compiler(model: SAE | Parallel, recipe: Recipe) -> Callable[[Callable], Callable]:
    """torch.compile, where it repays its time and works: it needs a C++ compiler, or Triton."""
    # On a CPU, it speeds up some variants and slows down others.
    is_worthwhile = model.W_dec.is_cuda and recipe.steps >= COMPILE_STEPS
    should_compile = is_worthwhile if recipe.compile is None else recipe.compile
    if should_compile and model.capturable and can_compile(model.W_dec.device):
        return cache(partial(torch.compile, dynamic=False))
    return lambda function: function


@cache
def can_compile(device: torch.device) -> bool:
    try:
        torch.compile(normalize_rows)(torch.ones(2, 2, device=device))
    except RuntimeError as error:
        warnings.warn(f"training without torch.compile, which failed: {error}", stacklevel=1)
        return False
    return True


def can_fuse_topk(pre: Tensor, k: int) -> bool:
    """`mask_largest` reads each row k times, so it is only for a small k * feature count."""
    return pre.is_cuda and torch.compiler.is_compiling() and k * pre.shape[-1] <= 2**14


def mask_largest(pre: Tensor, k: int) -> Tensor:
    """True at each row's k largest values. Unlike `topk`, this compiles to one kernel."""
    # bf16 values often tie. So scale each column differently, by less than one rounding step:
    # with at most 2**14 columns, the factor stays below 1 + eps / 2.
    columns = torch.arange(pre.shape[-1], device=pre.device)
    keys = pre.float() * (1 + columns * (torch.finfo(pre.dtype).eps / 2**15))
    threshold = keys.amax(-1, keepdim=True)
    for _ in range(k - 1):  # lower the threshold to the next largest key
        threshold = torch.where(keys < threshold, keys, -math.inf).amax(-1, keepdim=True)
    return keys >= threshold


def replay_on_gpu(model: SAE | Parallel, adam: torch.optim.Adam) -> Callable[[Step], Step]:
    if model.capturable and model.W_dec.is_cuda:
        return partial(GraphedStep, adam=adam)
    return lambda take_step: take_step


class GraphedStep:
    """Records a step's kernels as a CUDA graph, and then replays them with no Python in between.

    A replay uses the memory that was recorded. So the indices are copied into one tensor, and the
    learning rate and resampling must write in place.
    """

    def __init__(self, take_step: Step, adam: torch.optim.Adam) -> None:
        self.take_step = take_step
        self.adam = adam
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream(adam.param_groups[0]["lr"].device)  # needed for recording
        self.step_count = 0

    def __call__(self, indices: Tensor) -> None:
        self.step_count += 1
        if self.step_count <= 2:  # These create Adam's state and compile, which can't be recorded.
            torch.cuda.synchronize(indices.device)
            with torch.cuda.stream(self.stream):
                self.take_step(indices)
            self.stream.synchronize()
            return
        with torch.cuda.device(indices.device):
            if self.step_count == 3:
                self.indices = indices.clone()
                self.adam.param_groups[0]["capturable"] = True
                options: dict = {"stream": self.stream, "capture_error_mode": "thread_local"}
                with torch.cuda.graph(self.graph, **options):
                    self.take_step(self.indices)  # this records the step, and doesn't run it
            self.indices.copy_(indices)
            self.graph.replay()


if __name__ == "__main__":
    torch.manual_seed(0)
    planted = F.normalize(torch.randn(48, 32), dim=-1)
    present = torch.zeros(8192, 48).scatter(1, torch.rand(8192, 48).topk(3).indices, 1)
    activations = present * (1 + torch.rand(8192, 48)) @ planted
    print("Each example sums 3 of 48 hidden directions in 32 dimensions. Can an SAE find them?")
    for kind, setting in {"vanilla": 2, "gated": 2, "topk": 3, "jumprelu": 1}.items():
        result = train(activations, kind, setting, features=128)
        cosines = planted @ F.normalize(result.W_dec, dim=-1).T  # (hidden direction, feature)
        found = (cosines.amax(1) > 0.95).sum()
        scores = measure(result, activations)
        print(f"{kind:>9}: found {found} of 48,", end=" ")
        print(f"with {scores['l0']:.1f} active and {scores['error']:.1%} of the variance lost")
