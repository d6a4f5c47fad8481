import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import editing

U = tensor([[1.0, 0], [0, 1], [-1, 0]])


def list_fields(exchange):
    return [field.item() for field in exchange]


def test_an_edit_worked_by_hand():
    """From (3, 1) to (-2, 1): removing 3 u0 leaves a gap of 2, and adding 2 u2 closes it."""
    f, f_target = tensor([[3.0, 1, 0]]), tensor([[0.0, 1, 2]])
    exchange = editing.agnostic(f @ U, f_target @ U, f, f_target, U)
    assert list_fields(exchange) == [0, 3, 2, 2]
    assert editing.apply(f @ U, exchange, U).tolist() == [[-2, 1]]
    assert editing.weight(f, exchange, U).item() == pytest.approx(9 / 10)


def test_a_feature_may_leave_and_return_at_its_counterfactual_value():
    f, f_target = tensor([[3.0, 0, 0]]), tensor([[1.0, 0, 0]])
    assert list_fields(editing.agnostic(f @ U, f_target @ U, f, f_target, U)) == [0, 3, 0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_the_greedy_shortcut_equals_trying_every_feature(seed):
    torch.manual_seed(seed)
    (a, target), (f, g), u = (
        torch.randn(2, 30, 5),
        torch.randn(2, 30, 20).relu(),
        torch.randn(20, 5),
    )
    exchange = editing.agnostic(a, target, f, g, u)
    for i in range(30):
        out = min(f[i].nonzero()[:, 0], key=lambda j: (a[i] - f[i, j] * u[j] - target[i]).norm())
        rest = a[i] - f[i, out] * u[out]
        into = min(g[i].nonzero()[:, 0], key=lambda j: (rest + g[i, j] * u[j] - target[i]).norm())
        assert (exchange.removed[i], exchange.added[i]) == (out, into)
    every = [exchange._replace(removed=torch.full((30,), j), alpha=f[:, j]) for j in range(20)]
    assert_close(sum(editing.weight(f, each, u) for each in every), torch.ones(30))


def test_enough_exchanges_copy_the_counterfactual_and_more_do_nothing():
    u = torch.eye(5)
    f, f_target = tensor([[3.0, 1, 2, 0, 0]]), tensor([[0.0, 4, 0, 1, 2]])
    a, distances = f @ u, []
    exchanges = editing.agnostic_several(a, f_target @ u, f, f_target, u, count=4)
    for count in range(1, 5):
        edited = editing.apply_several(a, exchanges[:count], u)
        distances.append(editing.distance(edited, f_target @ u).item())
    assert distances[0] > distances[1] > distances[2] == distances[3] == 0


def test_total_variation_is_the_probability_that_is_misplaced():
    p, truth = tensor([[0.5, 0.5, 0], [1, 0, 0]]), tensor([[0.25, 0.5, 0.25], [0, 0, 1]])
    assert editing.total_variation(p, truth).tolist() == [0.25, 1]


def test_an_empty_code_edits_nothing_and_has_no_magnitude():
    a, f = tensor([[1.0, 2]]), torch.zeros(1, 3)
    for exchange in editing.agnostic(a, -a, f, f, U), editing.at_random(f, f):
        assert torch.equal(editing.apply(a, exchange, U), a)
        assert editing.weight(f, exchange, U).isnan().all()


def test_f1_and_the_edits_that_use_it():
    f = tensor([[2.0, 1, 0], [4, 1, 0], [0, 1, 5], [0, 1, 0]])
    stats = editing.interpret(f, tensor([7, 7, 9, 9]))
    assert_close(stats.f1, tensor([[1, 2 / 3, 0], [0, 2 / 3, 2 / 3]]))
    old, new = tensor([7]), tensor([9])
    assert list_fields(editing.aware(f[:1], f[2:3], stats, old, new)) == [0, 2, 1, 1]  # a tie
    assert list_fields(editing.aware(f[3:], tensor([[0.0, 0, 6]]), stats, old, new)) == [1, 1, 2, 6]
    assert list_fields(editing.blind(f[3:], stats, new, old)) == [1, 1, 0, 3]
    with pytest.raises(ValueError, match="value 8"):
        editing.aware(f[:1], f[:1], stats, old, tensor([8]))
    assert not editing.interpret(f, tensor([7, 7, 9, 9]), values=tensor([8])).f1[1].any()


def test_the_random_control_picks_among_active_features():
    f = tensor([[1.0, 0, 2]]).expand(100, 3)
    exchange = editing.at_random(f, f.roll(1, 1))
    assert set(exchange.removed.tolist()) == {0, 2} and set(exchange.added.tolist()) == {0, 1}


def test_copying_along_a_direction_leaves_the_rest_alone():
    a, source = tensor([[1.0, 2], [1, 2]]), tensor([[5.0, 9], [5, 9]])
    assert editing.copy_along(a, tensor([[-3.0, 0], [0, 0]]), source).tolist() == [[5, 2], [1, 2]]


def test_scores():
    wilson = editing.accuracy(torch.arange(10), torch.arange(10).clamp(max=7))
    assert wilson == pytest.approx((0.8, 0.490, 0.943), abs=1e-3)
    paired = editing.advantage(tensor([1, 1, 1, 0]), tensor([1, 0, 0, 0]), torch.ones(4))
    assert paired[1] < 0 < paired[0] == 0.5 < paired[2] < 1
    assert editing.mean_max_cosine(U, tensor([[3.0, 4], [-2, 0]])) == pytest.approx(0.8)
    distances, magnitudes = tensor([2.0, 1.0, 1.5]), tensor([torch.nan, 0.9, 0.3])
    assert [editing.choose(distances, magnitudes, penalty) for penalty in (0, 10)] == [1, 2]


def test_bad_input_is_named():
    a, f = torch.ones(4, 2), torch.ones(4, 3)
    with pytest.raises(ValueError, match="feature, d"):
        editing.agnostic(a, a, f, f, U.T)
    with pytest.raises(ValueError, match="finite"):
        editing.agnostic(a, a / 0, f, f, U)


def test_spearman_ranks_ties_by_their_mean():
    assert editing.spearman(tensor([1, 2, 3]), tensor([100, 10, 1])) == pytest.approx(-1)
    tied = editing.spearman(tensor([1, 2, 2, 3]), tensor([1, 2, 3, 4]))
    assert tied == pytest.approx(0.9487, abs=1e-4)


def test_spearman_handles_more_values_than_a_square_matrix_could():
    x = torch.arange(200_000)  # that matrix would take 320 GB
    assert editing.spearman(x, -(x**2)) == pytest.approx(-1)


def test_the_distance_is_the_mean_of_the_lengths():
    a = tensor([[3.0, 4], [0, 1], [0, 0]])
    assert editing.distance(a, torch.zeros(3, 2)) == (5 + 1 + 0) / 3


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (torch.ones(100), (1, 0.963, 1)),  # these three are Wilson's intervals
        (torch.zeros(100), (0, 0, 0.037)),
        (torch.arange(100) > 0, (0.99, 0.9455, 0.9982)),
        (torch.full((100,), 0.5), (0.5, 0.4815, 0.5185)),
    ],
)
def test_an_interval_has_a_width_and_stays_within_its_bounds(scores, expected):
    assert editing.mean_with_interval(scores) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("loss_rate", [0.02, 0.1, 0.5])
def test_an_interval_covers_the_true_mean_95_percent_of_the_time(loss_rate):
    torch.manual_seed(0)
    samples = 1 - torch.rand(400, 50) * (torch.rand(400, 50) < loss_rate)
    intervals = [editing.mean_with_interval(sample) for sample in samples]
    assert sum(low <= 1 - loss_rate / 2 <= high for _, low, high in intervals) >= 0.93 * 400


def test_the_interval_of_many_unbounded_scores_is_the_normal_one():
    scores = 5 * torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    mean, low, high = editing.mean_with_interval(scores)
    assert (mean - low, high - mean) == pytest.approx((0.098, 0.098), rel=0.06)


def test_a_negative_coefficient_is_active():
    f, f_target = tensor([[-3.0, 1, 0]]), tensor([[0.0, -2, 0]])
    exchange = editing.agnostic(f @ U, f_target @ U, f, f_target, U)
    assert list_fields(exchange) == [0, -3, 1, -2]
    stats = editing.interpret(torch.cat([f, f_target]), tensor([0, 1]))
    assert (stats.f1[0, 0], stats.mean_activation[0, 0]) == (1, -3)
    assert list_fields(editing.blind(f, stats, tensor([0]), tensor([1]))) == [0, -3, 1, -2]


def test_prompts_are_edited_alike_in_any_chunk(monkeypatch):
    torch.manual_seed(0)
    (a, target), (f, g) = torch.randn(2, 30, 2), torch.randn(2, 30, 3).relu()
    old, new = torch.randint(4, (2, 30))

    def edits():
        stats = editing.interpret(f, old)
        return editing.agnostic(a, target, f, g, U), editing.aware(f, g, stats, old, new)

    whole = edits()
    monkeypatch.setattr(editing, "CHUNK", 7)
    assert_close(edits(), whole)


def list_calls():
    a, f, n = torch.ones(4, 2), torch.ones(4, 3), torch.arange(4)
    stats, exchange = editing.interpret(f, n), editing.at_random(f, f)
    return {
        "agnostic": (editing.agnostic, [a, a, f, f, U]),
        "aware": (lambda f, g, old, new: editing.aware(f, g, stats, old, new), [f, f, n, n]),
        "blind": (lambda f, old, new: editing.blind(f, stats, old, new), [f, n, n]),
        "at_random": (editing.at_random, [f, f]),
        "interpret": (editing.interpret, [f, n]),
        "apply": (lambda a, *e: editing.apply(a, editing.Exchange(*e), U), [a, *exchange]),
        "weight": (lambda f, *e: editing.weight(f, editing.Exchange(*e), U), [f, *exchange]),
        "copy_along": (editing.copy_along, [a, a, a]),
        "distance": (editing.distance, [a, a]),
        "choose": (editing.choose, [a[:, 0], a[:, 0]]),
        "accuracy": (editing.accuracy, [n, n]),
        "advantage": (editing.advantage, [n, n, n]),
        "spearman": (editing.spearman, [n, n]),
    }


@pytest.mark.parametrize("name", list_calls())
def test_nothing_is_broadcast(name):
    """Give each argument in turn a stray axis, or only its first row."""
    function, arguments = list_calls()[name]
    function(*arguments)
    for i, good in enumerate(arguments):
        for bad in good[:1], good[None], good[..., None]:
            with pytest.raises(ValueError, match="must be"):
                function(*arguments[:i], bad, *arguments[i + 1 :])
