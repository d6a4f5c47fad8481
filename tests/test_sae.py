import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import tensor
from torch.testing import assert_close

import editing
import sae

SETTINGS = {"vanilla": 1.0, "gated": 2.0, "topk": 2, "jumprelu": 0.5}
each_variant = pytest.mark.parametrize("variant", SETTINGS)


def plant_features(seed=0):
    """2048 sums of 2 out of 24 directions in 16 dimensions, and those directions."""
    torch.manual_seed(seed)
    directions = F.normalize(torch.randn(24, 16), dim=1)
    present = torch.zeros(2048, 24).scatter(1, torch.rand(2048, 24).topk(2).indices, 1)
    return present * (1 + torch.rand(2048, 24)) @ directions, directions


def count_recovered(trained, directions):
    return ((directions @ F.normalize(trained.W_dec, dim=1).T).amax(1) > 0.95).sum()


def train_small(a, variant, sparsity=None, **options):
    options = {"features": 40, "steps": 40, "batch_size": 64, "bf16": False} | options
    return sae.train(a, variant, sparsity or SETTINGS[variant], **options)


def train_with_coordinates(variant):
    """An SAE whose origin, basis, scale and biases all matter, and its raw activations."""
    a = 5 * plant_features()[0] + 3
    coordinates = torch.randn(16), torch.eye(16) + 0.1 * torch.randn(16, 16)
    return train_small(a, variant, coordinates=coordinates, centre=False, checkpoints=[5]), a


def build_on_axes(cls, sparsity, **weights):
    """Two features along the axes of the plane."""
    built = cls(2, 2, sparsity)
    weights = {"W_enc": torch.eye(2), "W_dec": torch.eye(2)} | weights
    built.load_state_dict(weights, strict=False)
    return built


# ---- The variants ----


def test_the_vanilla_loss_by_hand():
    vanilla = build_on_axes(sae.Vanilla, 0.5, b_dec=tensor([1.0, 1]), b_enc=tensor([-1.0, 0]))
    a = tensor([[5.0, -1], [1, 1]])
    assert vanilla.encode(a).tolist() == [[3, 0], [0, 0]]
    assert vanilla(a).tolist() == [[4, 1], [1, 1]]
    assert vanilla.loss(a) == ((1 + 4) + 0.5 * 3) / 2


def test_the_gated_loss_by_hand():
    doubling = tensor([2.0, 2]).log()
    gated = build_on_axes(
        sae.Gated, 0.5, b_gate=tensor([-1.0, -3]), b_mag=tensor([-1.0, 0]), r_mag=doubling
    )
    a = tensor([[3.0, 2]])
    assert_close(gated.gate_and_f(a), (tensor([[2.0, 0]]), tensor([[5.0, 0]])))
    assert gated.loss(a).item() == pytest.approx((4 + 4) + 0.5 * 2 + (1 + 4))


def test_the_gated_auxiliary_loss_trains_the_gate_and_not_the_decoder():
    gated = build_on_axes(sae.Gated, 0.0, b_gate=tensor([-1.0, -1]))
    gated.loss(tensor([[3.0, 2]])).backward()  # f is exact, so only that term is left
    assert not gated.W_dec.grad.any() and gated.b_gate.grad.tolist() == [-2, -2]


def test_topk_keeps_the_largest_and_nothing_negative():
    a = tensor([[3.0, 2], [-1, -2]])
    assert build_on_axes(sae.TopK, 1).encode(a).tolist() == [[3, 0], [0, 0]]
    assert build_on_axes(sae.TopK, 1).loss(a) == (4 + 5) / 2


def test_jumprelu_is_a_step_whose_penalty_has_a_ramps_gradient():
    jump = build_on_axes(sae.JumpReLU, 1.0, log_threshold=torch.zeros(2))
    pre, f = jump.compute_pre_and_f(tensor([[1.1, 0.9], [3, -1]]))
    assert_close(f, tensor([[1.1, 0], [3, 0]]))
    jump.compute_step(pre).sum().backward()
    assert (
        jump.log_threshold.grad.tolist() == [-0.25, -0.5] and jump.b_enc.grad.tolist() == [0.25] * 2
    )


def test_the_penalty_makes_a_wide_jumprelu_sparse():
    torch.manual_seed(0)
    present = torch.zeros(1024, 24).scatter(1, torch.rand(1024, 24).topk(3).indices, 1)
    a = present * (1 + torch.rand(1024, 24)) @ torch.randn(24, 768)
    options = {"features": 64, "batch_size": 32, "steps": 600}
    dense, sparse = (sae.measure(train_small(a, "jumprelu", x, **options), a) for x in (0.05, 4))
    assert sparse["l0"] < 0.7 * dense["l0"] and sparse["l0"] < 9 and sparse["error"] < 0.05


@each_variant
def test_a_variant_is_an_ordinary_module(variant, tmp_path):
    module, a = sae.VARIANTS[variant](16, 40, SETTINGS[variant]), plant_features()[0]
    adam, first = torch.optim.Adam(module.parameters(), 0.01), module.loss(a)
    for _ in range(20):
        adam.zero_grad()
        module.loss(a).backward()
        adam.step()
    assert module.loss(a) < 0.9 * first
    assert_close(module(a.view(4, 512, 16)), module(a).view(4, 512, 16))
    sae.save(module, tmp_path / "module")
    assert_close(sae.load(tmp_path / "module")(a), module(a))


# ---- Training ----


@each_variant
@pytest.mark.parametrize("bf16", [False, True])
def test_every_variant_recovers_planted_features(variant, bf16):
    a, directions = plant_features()
    trained = train_small(a, variant, features=64, steps=1000, batch_size=128, bf16=bf16)
    assert count_recovered(trained, directions) >= 23
    assert_close(trained.inner.W_dec.norm(dim=1), torch.ones(64))


@pytest.mark.parametrize("variant", ["vanilla", "gated"])
@pytest.mark.parametrize("defect", ["offset", "huge rows"])
def test_the_defaults_handle_an_offset_and_huge_rows(variant, defect, tmp_path):
    a, directions = plant_features()
    if defect == "offset":
        a += 10
    else:
        a[::20] *= 30
    trained = sae.train(a, variant, SETTINGS[variant], features=64)
    assert count_recovered(trained, directions) >= 22
    assert sae.measure(trained, a)["error"] < 0.1  # which the huge rows dominate
    sae.save(trained, tmp_path / "trained")
    assert_close(sae.load(tmp_path / "trained")(a), trained(a))


@each_variant
@pytest.mark.parametrize("centre", [True, False])
def test_two_huge_rows_are_no_divergence(variant, centre):
    torch.manual_seed(0)
    a = torch.randn(1024, 16)
    a[[100, 900]] *= 100
    assert train_small(a, variant, learning_rate=1e-6, centre=centre).W_dec.isfinite().all()


def test_whitening_evens_out_the_variances_despite_a_huge_row():
    torch.manual_seed(0)
    a = torch.randn(2000, 8) * torch.linspace(1, 3, 8)

    def compute_variance_ratio(**options):
        trained = sae.train(torch.cat([a, torch.full((1, 8), 1e5)]), steps=1, **options)
        variances = torch.linalg.eigvalsh((a @ trained.basis).T.cov())
        return variances.max() / variances.min()

    assert compute_variance_ratio(whitening=0) > 8
    assert compute_variance_ratio(whitening=1) < compute_variance_ratio() < 5


def test_slight_whitening_is_a_slight_change():
    a = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    assert_close(sae.train(a, steps=1, whitening=1e-4).basis, torch.eye(8), atol=1e-3, rtol=0)


def test_the_default_recipe_is_less_sparse_and_does_not_whiten_in_the_residual_stream():
    head, residual = (sae.train(torch.randn(32, d), features=8, steps=1) for d in (128, 768))
    assert residual.sparsity < head.sparsity / 3
    assert residual.basis.equal(torch.eye(768)) and not head.basis.equal(torch.eye(128))


def test_only_the_default_recipe_has_at_most_a_feature_for_each_example():
    a = torch.randn(100, 8, generator=torch.Generator().manual_seed(0))
    assert len(sae.train(a, steps=1).W_dec) == 64
    assert len(sae.train(a[:20], steps=1).W_dec) == 20
    assert len(sae.train(a[:20], "gated", steps=1).W_dec) == 64


@pytest.mark.parametrize("shape", [(3, 16), (50, 1)])
def test_the_default_recipe_whitens_data_of_low_rank(shape):
    a = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    trained = sae.train(a, steps=300, sparsity=0.01, resample_at=())
    assert sae.measure(trained, a)["error"] < 0.05


def test_the_default_recipe_flips_a_binary_attribute_with_one_exchange():
    """The attribute's vector differs a little with the context, which makes topK split it."""
    torch.manual_seed(0)
    vectors = 3 * torch.randn(2, 1, 32) + torch.randn(2, 24, 32)  # (value, context, d)
    old, context = torch.randint(2, (800,)), torch.randint(24, (800,))
    noise = 0.3 * torch.randn(800, 32)
    a, a_target = vectors[old, context] + noise, vectors[1 - old, context] + noise

    def compute_remaining_fraction(trained):
        f, f_target = trained.encode(a), trained.encode(a_target)
        exchange = editing.aware(f, f_target, editing.interpret(f, old), old, 1 - old)
        edited = editing.apply(a, exchange, trained.W_dec)
        return editing.distance(edited, a_target) / editing.distance(a, a_target)

    by_default = compute_remaining_fraction(sae.train(a, steps=400))
    assert by_default < 0.9 * compute_remaining_fraction(sae.train(a, "topk", steps=400))


def test_the_default_learning_rate_falls_with_the_width():
    rates = [sae.get_learning_rate(500, sae.Recipe(), d, []) for d in (16, 64, 768)]
    assert rates == pytest.approx([0.02, 0.02, 0.00167], abs=1e-5)


def test_the_papers_scaling_gives_a_mean_length_of_root_d_about_the_origin():
    trained, a = train_with_coordinates("gated")
    x = (a - trained.origin) @ trained.basis * trained.scale
    assert x.norm(dim=1).mean() == pytest.approx(4) and x.mean(0).norm() > 1


@each_variant
def test_saes_train_in_parallel_as_they_would_alone(variant, monkeypatch):
    data, names = torch.stack([plant_features(seed)[0] for seed in range(3)]), ["a", "b", "c"]
    options = {"features": 200, "steps": 20, "checkpoints": [3], "resample_at": [0.8]}
    steps = []
    stack = train_small(data, variant, names=names, progress=steps.append, **options)
    assert steps == [3] * 20
    monkeypatch.setattr(sae.VARIANTS[variant], "vmaps", False)
    for trained, a, name in zip(stack, data, names):
        alone = train_small(a, variant, names=[name], **options)
        assert_close(sae.serialize_sae(trained)[0], sae.serialize_sae(alone)[0], atol=1e-3, rtol=0)
    assert not torch.allclose(
        train_small(data[0], variant, names=["z"], **options).W_dec, stack[0].W_dec
    )


def test_each_sae_of_a_stack_keeps_its_own_k_and_encodes_every_example():
    a = plant_features()[0]
    stack = train_small(a, "topk", [1, 3, 3, 2])
    assert stack.sparsity.tolist() == [1, 3, 3, 2]
    f = stack.encode(a.view(4, 512, 16))  # four prompts, and not one set of data for each SAE
    assert (f > 0).sum(-1).amax((1, 2)).tolist() == [1, 3, 3, 2]
    assert_close(f[3].flatten(0, 1), stack[3].encode(a))


@pytest.mark.parametrize(("variant", "bias"), [("vanilla", "b_enc"), ("gated", "b_gate")])
def test_resampling_touches_only_dead_features(variant, bias):
    x = plant_features()[0]
    module = train_small(x, variant, 0.1, steps=3, resample_at=[]).inner
    module.get_parameter(bias)[[3, 7]] = -1e3
    dead = torch.isin(torch.arange(40), tensor([3, 7]))
    adam = torch.optim.Adam(module.parameters())
    for parameter in module.parameters():
        adam.state[parameter] = {m: torch.ones_like(parameter) for m in ("exp_avg", "exp_avg_sq")}
    before = {name: weight.clone() for name, weight in module.named_parameters()}
    sae.resample_and_reset_optimizer(module, x, adam, [torch.Generator().manual_seed(0)])
    for name, parameter in module.named_parameters():
        mask = {"W_dec": dead[:, None], "b_dec": tensor(False)}.get(name, dead)
        assert ((parameter != before[name]) == mask).all()
        assert all(((moment == 0) == mask).all() for moment in adam.state[parameter].values())
    norms = module.W_enc.norm(dim=0)
    assert_close(norms[dead], 0.2 * norms[~dead].mean().expand(2))
    assert sae.measure(module, x)["dead"] == 0


def test_resampling_draws_examples_by_their_squared_loss():
    all_dead = sae.Vanilla(2, 3000, 1.0)
    all_dead.b_enc.data -= 100
    sae.resample(all_dead, tensor([[1.0, 0], [0, 2]]), torch.Generator().manual_seed(0))
    assert all_dead.W_dec[:, 0].mean().item() == pytest.approx(1 / 17, abs=0.015)  # 1² : 4²


def test_the_decoder_steps_along_the_unit_sphere():
    module, x = sae.Vanilla(16, 40, 1.0), plant_features()[0]
    before = module.W_dec.detach().clone()
    next(sae.optimize(module, x, sae.Recipe(bf16=False), []))
    assert module.W_dec.grad.norm() > 0.01
    assert_close((module.W_dec.grad * before).sum(1), torch.zeros(40))


def test_the_papers_schedule():
    recipe = sae.Recipe(steps=80_000, learning_rate=3e-4, warmup=0)
    epochs = {0: 1, 499: 1, 500: 0.1, 550: 0.55, 600: 1, 1000: 0.1, 1500: 1, 1750: 0.5, 2000: 0}
    for epoch, factor in epochs.items():
        learning_rate = sae.get_learning_rate(40 * epoch, recipe, 64, [20_000, 40_000])
        assert learning_rate == pytest.approx(3e-4 * factor)


def test_the_learning_rate_warms_up_linearly_and_reaches_adam():
    recipe = sae.Recipe(steps=100, learning_rate=0.1, warmup=0.04, bf16=False)
    rates = [sae.get_learning_rate(step, recipe, 16, []) for step in range(5)]
    assert rates == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1])
    module = sae.Vanilla(16, 40, 1.0)
    next(sae.optimize(module, plant_features()[0], recipe, []))
    assert_close(module.b_dec.abs(), torch.full((16,), 0.025))  # Adam's first step is ± the rate


@pytest.mark.parametrize("b_dec_start", ["mean", "zero"])
def test_b_dec_starts_at_the_mean_of_the_data_or_at_zero(b_dec_start):
    a = tensor([[1.0, 0], [1, 3], [10, 0]])
    options = {"steps": 1, "learning_rate": 1e-9, "centre": False, "b_dec_start": b_dec_start}
    expected = tensor([4.0, 1]) if b_dec_start == "mean" else torch.zeros(2)
    assert_close(train_small(a, "gated", **options).b_dec, expected)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_subclass_trains_inside_a_callers_autocast_as_it_does_outside(bf16):
    class Subclass(sae.Vanilla):
        pass

    a = plant_features()[0]
    expected = train_small(a, "subclass", 1, bf16=bf16)
    with torch.autocast("cpu", torch.bfloat16):
        actual = train_small(a, "subclass", 1, bf16=bf16)
    assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_topk_starts_tied():
    inner = train_small(plant_features()[0], "topk", steps=1, learning_rate=1e-9).inner
    assert_close(inner.W_enc, inner.W_dec.T)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_training_works_where_gradients_are_off(mode):
    expected = train_small(plant_features()[0], "gated")
    with mode():
        assert_close(train_small(plant_features()[0], "gated").state_dict(), expected.state_dict())


def test_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="diverged"):
        train_small(plant_features()[0], "vanilla", learning_rate=1e4)


def test_a_passing_spike_in_the_loss_is_no_divergence_but_nan_is_at_once(monkeypatch):
    """On the paper's schedule, resampling can multiply a gated SAE's loss by thousands."""
    squared_error = sae.squared_error

    def train_with_spike(height):
        done = []

        def add_spike(a, a_hat):
            return squared_error(a, a_hat) + (height if 240 < len(done) < 255 else 0)

        monkeypatch.setattr(sae, "squared_error", add_spike)
        return train_small(plant_features()[0], "gated", steps=260, progress=done.append)

    assert train_with_spike(1e6).W_dec.isfinite().all()
    with pytest.raises(sae.TrainingDivergedError, match="by step 250"):
        train_with_spike(torch.nan)


@pytest.mark.parametrize(
    ("a", "options", "cause"),
    [
        (torch.ones(8), {}, "example, d"),
        (torch.full((8, 4), torch.nan), {}, "finite"),
        (torch.zeros(8, 4), {}, "zero"),
        (torch.ones(8, 4), {"variant": "sparse"}, "unknown variant"),
        (torch.ones(8, 4), {"variant": "topk", "sparsity": 9, "features": 8}, "k = 9 is above"),
        (torch.ones(8, 4), {"variant": "topk", "sparsity": 1.5}, "positive integer"),
        (torch.ones(8, 4), {"steps": 0}, "positive"),
        (torch.ones(2, 8, 4), {"sparsity": [1, 2, 3]}, "stack of 2"),
        (torch.ones(8, 4), {"coordinates": (torch.ones(1), torch.eye(4))}, "origin"),
        (torch.ones(40, 19, 4), {}, "flatten"),
        (torch.ones(8, 4), {"checkpoints": [0.5]}, "checkpoints are steps"),
        (torch.ones(8, 4), {"warmup": 100}, "warmup is measured in fractions of the steps"),
        (torch.ones(8, 4), {"resample_at": [15, 30]}, "resample_at is measured in fractions"),
        (torch.ones(8, 4), {"whitening": 80}, "whitening must be from 0 to 1"),
        (torch.ones(8, 4), {"b_dec_start": "median"}, "'mean' or 'zero'"),
    ],
)
def test_bad_training_input_is_named(a, options, cause):
    with pytest.raises(ValueError, match=cause):
        sae.train(a, **options)


@each_variant
def test_a_step_reads_nothing_back(variant):
    """What a GPU needs in order to stay busy."""
    a = plant_features()[0].expand(2, -1, -1)

    def count_reads(steps):
        calls = []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                calls.append(function.__name__)
                return function(*args, **(kwargs or {}))

        with Watch():
            train_small(a, variant, steps=steps, resample_at=[], names=["a", "b"])
        return sum(name in ("item", "tolist", "cpu", "nonzero", "__bool__") for name in calls)

    assert count_reads(5) == count_reads(25) > 0


# ---- Using a trained SAE ----


@each_variant
def test_an_edit_along_w_dec_equals_an_edit_of_the_coefficients(variant):
    trained, a = train_with_coordinates(variant)
    f = trained.encode(a)
    assert_close(f @ trained.W_dec + trained.b_dec, trained.decode(f), atol=1e-4, rtol=0)

    exchange = editing.at_random(f, f.roll(1, 0))
    f_edited = f.clone()
    f_edited[range(len(a)), exchange.removed] -= exchange.alpha
    f_edited[range(len(a)), exchange.added] += exchange.beta
    expected = a + trained.decode(f_edited) - trained.decode(f)
    assert_close(editing.apply(a, exchange, trained.W_dec), expected, atol=1e-4, rtol=0)


@each_variant
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_cast_sae_works(variant, dtype, tmp_path):
    trained, a = train_with_coordinates(variant)
    error = sae.measure(trained, a)["error"].item()
    trained.to(dtype)
    sae.save(trained, tmp_path / "cast")
    for cast in trained, sae.load(tmp_path / "cast"):
        assert sae.measure(cast, a)["error"].item() == pytest.approx(error, rel=0.05)
    f = trained.encode(a)
    exchange = editing.agnostic(a, a.roll(1, 0), f, f.roll(1, 0), trained.W_dec)
    edited = editing.apply(a, exchange, trained.W_dec)
    assert editing.distance(edited, a.roll(1, 0)) < editing.distance(a, a.roll(1, 0))


def test_a_wrong_width_is_not_broadcast():
    trained, a = train_with_coordinates("topk")
    with pytest.raises(ValueError, match="expected shape"):
        trained.encode(a[:, :1])


def test_measure_by_hand(monkeypatch):
    monkeypatch.setattr(sae, "CHUNK", 1)
    vanilla, a = build_on_axes(sae.Vanilla, 1.0), tensor([[1.0, -2], [-1, 0], [3, -1]])
    measured = sae.measure(vanilla, a)
    assert measured == pytest.approx({"l0": 2 / 3, "error": 6 / 10, "dead": 0.5, "empty": 1 / 3})
    assert sae.measure(vanilla, a, basis=tensor([[1.0, 0], [0, 0]]))["error"] == 1 / 8


@each_variant
def test_a_saved_sae_works_on_raw_activations(variant, tmp_path):
    trained, a = train_with_coordinates(variant)
    sae.save(trained, tmp_path / "one.safetensors")
    loaded = sae.load(tmp_path / "one.safetensors")
    assert torch.equal(loaded(a), trained(a))
    assert torch.equal(loaded.checkpoints[5].encode(a), trained.checkpoints[5].encode(a))
    assert not torch.equal(loaded.checkpoints[5].W_dec, loaded.W_dec)


def test_an_unknown_format_is_refused(tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "new", {"format": "2", "variant": "topk"})
    with pytest.raises(ValueError, match="format 1"):
        sae.load(tmp_path / "new")


def test_a_file_saved_in_format_1_still_opens():
    trained = sae.load(Path(__file__).with_name("format1.safetensors"))
    a = tensor([[5.0, 3, 3, 3]])  # it was trained on a few points such as this
    assert_close(trained(a), a, atol=0.05, rtol=0)
    assert list(trained.checkpoints) == [1]


def test_a_format_1_stack_opens_whole_and_is_saved_as_it_was():
    path = Path(__file__).with_name("format1_run") / "saes/gated_z7.9@END.safetensors"
    stored = {name: t for name, t in load_file(path).items() if not name.startswith("curve_")}
    assert_close(sae.serialize_sae(sae.load(path))[0], stored, atol=0, rtol=0)


def test_what_would_load_as_another_sae_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs its scaling"):
        sae.save(train_with_coordinates("topk")[0].inner, tmp_path / "inner")
    with pytest.raises(ValueError, match="there is a topk already"):

        class Topk(sae.Vanilla):
            pass


def test_a_negative_coefficient_is_active_too():
    f = tensor([[-1.0, 0], [-2, 0]])
    measured = sae.measure(build_on_axes(sae.Vanilla, 1.0), f, f)
    assert measured == {"l0": 1, "error": 0, "dead": 0.5, "empty": 0}


def test_a_write_to_w_dec_takes_effect_and_is_saved(tmp_path):
    trained, a = train_with_coordinates("topk")
    f = trained.encode(a)
    feature = f.sum(0).argmax()
    expected = trained.decode(f.index_fill(1, feature, 0))
    trained.W_dec[feature] = 0
    assert_close(trained(a), expected)
    sae.save(trained, tmp_path / "ablated")
    assert_close(sae.load(tmp_path / "ablated")(a), expected, atol=1e-4, rtol=0)


def test_a_write_to_b_dec_takes_effect_and_is_not_saved_silently(tmp_path):
    trained, a = train_with_coordinates("topk")
    expected = trained(a) + 1
    trained.b_dec += 1
    assert_close(trained(a), expected)
    with pytest.raises(ValueError, match="b_dec can't be saved"):
        sae.save(trained, tmp_path / "shifted")


@pytest.mark.parametrize("name", ["scale", "origin", "basis", "limit", "curve_slope"])
def test_a_parameter_with_a_reserved_name_is_refused_before_training(name):
    class Reserved(sae.Vanilla):
        def __init__(self, *args):
            super().__init__(*args)
            self.register_parameter(name, torch.nn.Parameter(torch.ones(())))

    with pytest.raises(ValueError, match=f"reserve the name '{name}'"):
        train_small(plant_features()[0], "reserved", 1, progress=pytest.fail)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_plain_attribute_is_refused_by_name_unless_loading_restores_it(is_constant, tmp_path):
    class Gain(sae.Vanilla):
        def __init__(self, d, n_features, sparsity):
            super().__init__(d, n_features, sparsity)
            self.gain = torch.linspace(1, 2, n_features) if is_constant else torch.rand(n_features)

        def encode(self, a):
            return super().encode(a) * self.gain

    a = plant_features()[0]
    trained = train_small(a, "gain", 1)
    if is_constant:
        sae.save(trained, tmp_path / "gain")
        assert_close(sae.load(tmp_path / "gain")(a), trained(a))
    else:
        with pytest.raises(ValueError, match="register these: gain$"):
            sae.save(trained, tmp_path / "gain")
        assert not list(tmp_path.iterdir())


def test_a_loaded_sae_is_independent_of_its_file(tmp_path):
    trained, a = train_with_coordinates("gated")
    path = tmp_path / "gated"
    sae.save(trained, path)
    loaded = sae.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(loaded.state_dict(), trained.state_dict(), atol=0, rtol=0)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_a_saved_file_follows_the_umask(tmp_path, umask, mode):
    previous_umask = os.umask(umask)
    try:
        sae.save(sae.TopK(2, 2, 1), tmp_path / "topk")
    finally:
        os.umask(previous_umask)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [mode]


# ---- Compilation and CUDA graphs ----

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def train_with_resampling(variant, device, **options):
    """Two SAEs with enough features that some die, are resampled, and are in a checkpoint."""
    a = torch.stack([plant_features(seed)[0] for seed in range(2)]).to(device)
    options |= {"features": 200, "steps": 20, "checkpoints": [3, 18], "resample_at": [0.8]}
    stack = train_small(a, variant, SETTINGS.get(variant, 1), names=["a", "b"], **options)
    return sae.serialize_sae(stack)[0]


@pytest.fixture
def compile_without_kernels(monkeypatch):
    """Trace as torch.compile does, but generate no C++, which takes a minute. Counts the graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(sae, "can_compile", lambda device: True)
    yield graphs
    torch.compiler.reset()


def test_compiled_training_equals_eager_training_and_serves_every_penalty(compile_without_kernels):
    expected = train_with_resampling("gated", "cpu")
    assert_close(train_with_resampling("gated", "cpu", compile=True), expected)
    assert len(compile_without_kernels) == 3  # the loss, the projection and the normalisation
    a = torch.randn(2, 2048, 16)
    train_small(a, "gated", 0.123, names=["a", "b"], features=200, steps=2, compile=True)
    assert len(compile_without_kernels) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_only_long_schedules_on_a_gpu_are_compiled_by_default(
    device, compile_without_kernels, monkeypatch
):
    train_with_resampling("gated", device)
    assert not compile_without_kernels
    monkeypatch.setattr(sae, "COMPILE_STEPS", 20)
    train_with_resampling("gated", device)
    assert bool(compile_without_kernels) == (device == "cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("feature_count, k", [(512, 3), (512, 24), (200, 5), (2**14, 1)])
def test_the_fused_mask_selects_the_k_largest_despite_ties(dtype, feature_count, k):
    pre = torch.randn(200, feature_count, generator=torch.Generator().manual_seed(0)).to(dtype)
    mask = sae.mask_largest(pre, k)
    assert (mask.sum(1) == k).all()
    assert pre[mask].view(-1, k).sort(descending=True).values.equal(pre.topk(k).values)


def test_training_is_eager_where_compilation_fails(monkeypatch):
    def raise_compiler_error(graph, inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=raise_compiler_error))
    monkeypatch.setattr(sae, "can_compile", sae.can_compile.__wrapped__)
    with pytest.warns(UserWarning, match="training without torch.compile"):
        actual = train_with_resampling("topk", "cpu", compile=True)
    assert_close(actual, train_with_resampling("topk", "cpu"), atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_a_variant_with_python_state_runs_its_loss_at_every_step(device):
    calls = []

    class Annealed(sae.Vanilla):
        vmaps = True

        def loss(self, a):
            calls.append(None)
            return super().loss(a) * len(calls)

    train_with_resampling("annealed", device, compile=True)
    assert not Annealed.capturable and len(calls) == 20 + 2  # and twice to check for divergence


@each_variant
def test_a_step_writes_only_in_place(variant):
    """A replayed CUDA graph would not see a tensor that was replaced."""
    x = plant_features()[0][None]
    model = sae.Parallel([sae.build_sae(variant, 16, 200, SETTINGS[variant])])
    addresses = [weight.data_ptr() for weight in model.parameters()]
    recipe = sae.Recipe(steps=20, resample_at=[0.8], bf16=False)
    list(sae.optimize(model, x, recipe, [torch.Generator()]))
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert model.saes[0].W_dec.data_ptr() == model.W_dec.data_ptr()


@requires_cuda
@each_variant
@pytest.mark.parametrize("bf16", [False, True])
def test_a_replayed_graph_equals_the_eager_loop(variant, bf16, monkeypatch):
    actual = train_with_resampling(variant, "cuda", bf16=bf16)
    monkeypatch.setattr(sae, "replay_on_gpu", lambda model, adam: lambda take_step: take_step)
    assert_close(actual, train_with_resampling(variant, "cuda", bf16=bf16))


@requires_cuda
@pytest.mark.parametrize("variant", ["gated", "topk"])
def test_a_compiled_graph_equals_the_eager_loop_within_rounding(variant):
    actual = train_with_resampling(variant, "cuda", compile=True)
    assert_close(actual, train_with_resampling(variant, "cuda"), atol=2e-3, rtol=0)
