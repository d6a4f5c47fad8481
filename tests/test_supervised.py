import pytest
import torch
from torch.testing import assert_close

import supervised

LABELS = {"io": torch.tensor([70, 70, 5, 5]), "pos": torch.tensor([0, 1, 0, 1])}
A = torch.tensor([[13.0, 1], [13, -1], [7, 1], [7, -1]])  # (10, 0) ± (3, 0) ± (0, 1)


def test_vectors_are_conditional_means_less_the_mean():
    dictionary = supervised.fit(A, LABELS)
    assert dictionary.lookup("io", torch.tensor([5, 70])).round(decimals=5).tolist() == [
        [-3, 0],
        [3, 0],
    ]
    assert_close(dictionary.reconstruct(LABELS), A)


def test_an_edit_changes_one_attribute_and_keeps_the_rest():
    edited = supervised.fit(A, LABELS).edit(A, "pos", LABELS["pos"], 1 - LABELS["pos"])
    assert_close(edited, A[[1, 0, 3, 2]])


def test_weights_are_fractions_of_the_reconstruction():
    dictionary = supervised.fit(A, LABELS)
    assert_close(dictionary.weight("io", LABELS), torch.full((4,), 0.9))
    assert_close(dictionary.weight("pos", LABELS), torch.full((4,), 0.1))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="never saw io = 6"):
        supervised.fit(A, LABELS).edit(A, "io", LABELS["io"], torch.full((4,), 6))
    with pytest.raises(ValueError, match="3 prompts"):
        supervised.fit(A[:3], LABELS)
    with pytest.raises(ValueError, match="finite"):
        supervised.fit(A / 0, LABELS)


def test_labels_are_not_broadcast():
    dictionary, io = supervised.fit(A, LABELS), LABELS["io"]
    for bad in io[:1], io[:, None]:
        with pytest.raises(ValueError, match="labels"):
            dictionary.weight("pos", LABELS | {"io": bad})
        with pytest.raises(ValueError, match="labels"):
            dictionary.edit(A, "io", io, bad)


def test_means_of_bf16_activations_are_right():
    a, labels = A.repeat(2000, 1).bfloat16(), {"io": LABELS["io"].repeat(2000)}
    assert supervised.fit(a, labels).vectors["io"].tolist() == [[-3, 0], [3, 0]]


def test_unequal_groups_are_divided_by_their_own_counts():
    a = torch.tensor([[1.0], [2], [3], [10]])
    dictionary = supervised.fit(a, {"group": torch.tensor([0, 0, 0, 1])})
    assert dictionary.mean.tolist() == [4]
    assert dictionary.vectors["group"].tolist() == [[2 - 4], [10 - 4]]


def test_an_edit_is_exact_when_two_labels_agree_on_90_percent_of_prompts():
    torch.manual_seed(0)
    first_vectors, second_vectors = torch.randn(2, 2, 8)
    first = (torch.rand(1000) < 0.4).long()
    second = torch.where(torch.rand(1000) < 0.9, first, 1 - first)
    a = first_vectors[first] + second_vectors[second]
    labels = {"first": first, "second": second}
    dictionary = supervised.fit(a, labels)
    expected = first_vectors[1 - first] + second_vectors[second]
    assert_close(dictionary.edit(a, "first", first, 1 - first), expected)
    assert_close(dictionary.reconstruct(labels), a)
    assert_close(dictionary.lookup("first", first).mean(0), torch.zeros(8))


def test_independent_labels_give_the_conditional_means_within_sampling_error():
    torch.manual_seed(0)
    colour, shape = torch.randint(5, (20_000,)), torch.randint(3, (20_000,))
    a = torch.randn(5, 4)[colour] + torch.randn(3, 4)[shape] + torch.randn(20_000, 4)
    expected = torch.stack([a[colour == value].mean(0) for value in range(5)]) - a.mean(0)
    vectors = supervised.fit(a, {"colour": colour, "shape": shape}).vectors["colour"]
    assert_close(vectors, expected, atol=0.05, rtol=0)


def test_an_attribute_that_another_determines_keeps_most_of_its_effect():
    noun = torch.arange(200) % 20
    number = noun % 2
    dictionary = supervised.fit(number[:, None].float(), {"noun": noun, "number": number})
    singular, plural = dictionary.vectors["number"][:, 0]
    assert plural - singular == pytest.approx(10 / 11, abs=1e-3)
