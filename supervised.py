"""Supervised feature dictionaries: what sparse autoencoders are measured against.

Given labels, take one vector for each value of each attribute: the mean activation of the prompts
with that value, minus the overall mean. For prompts about coloured shapes,

    a  ≈  mean + v[colour = red] + v[shape = square]

and an edit swaps one of these vectors for another:

    dictionary = fit(a_train, {"colour": colours, "shape": shapes})
    a_edited = dictionary.edit(a, "colour", old=old_colours, new=new_colours)

Activations are (prompt, d). Labels are (prompt,) integers of any range, such as token ids.
If most red things are square, the mean for red contains some of the square's vector. `fit`
corrects for that, which changes nothing where the attributes vary independently.

This is Section 2 of "Sparse Autoencoders Match Supervised Features for Model Steering on the IOI
Task" (Makelov, 2024), which calls it the "skyline" that an SAE should reach.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Dictionary:
    mean: Tensor  # (d,)
    values: dict[str, Tensor]  # attribute -> its values in increasing order, (value,)
    vectors: dict[str, Tensor]  # attribute -> their vectors, (value, d)

    def lookup(self, attribute: str, labels: Tensor) -> Tensor:
        """The vector of each prompt's value, (prompt, d)."""
        if attribute not in self.values:
            raise ValueError(f"no attribute {attribute!r}: the dictionary has {list(self.values)}")
        _check_labels({attribute: labels}, labels.numel())
        values = self.values[attribute]
        labels = labels.to(values.device, torch.long).contiguous()
        unseen = labels[~torch.isin(labels, values)]
        if len(unseen):
            raise ValueError(f"the dictionary never saw {attribute} = {unseen[0].item()}")
        rows = torch.searchsorted(values, labels)  # each label's index among the sorted values
        return self.vectors[attribute][rows]

    def reconstruct(self, labels: dict[str, Tensor]) -> Tensor:
        """Predict activations from their labels alone."""
        if missing := self.values.keys() - labels.keys():
            raise ValueError(f"there are no labels for {min(missing)!r}")
        _check_labels(labels, max(label.numel() for label in labels.values()))
        return self.mean + sum(self.lookup(name, labels[name]) for name in self.values)

    def edit(self, a: Tensor, attribute: str, old: Tensor, new: Tensor) -> Tensor:
        """Take the old value's vector out of each activation and put the new value's in."""
        if a.shape[1:] != self.mean.shape:
            raise ValueError(f"a must be (prompt, {len(self.mean)}), not {tuple(a.shape)}")
        _check_activations(a)
        _check_labels({"old": old, "new": new}, len(a))
        edited = a - self.lookup(attribute, old) + self.lookup(attribute, new)
        return edited.to(a.dtype) if a.is_floating_point() else edited

    def weight(self, attribute: str, labels: dict[str, Tensor]) -> Tensor:
        """The attribute's fraction of each reconstruction (Section 3.2). The weights sum to 1."""
        total = self.reconstruct(labels) - self.mean  # (prompt, d)
        part = self.lookup(attribute, labels[attribute])
        return (part * total).sum(-1) / total.square().sum(-1)


def fit(a: Tensor, labels: dict[str, Tensor]) -> Dictionary:
    """With independent attributes, v[attribute = value] = E[a | attribute = value] - E[a].

    In general, these are the vectors that make the squared error of `reconstruct` least.
    """
    _check_activations(a)
    _check_labels(labels, len(a))
    centred = a.cpu().double()  # a long sum in bf16 stops growing
    mean = centred.mean(0)
    centred = centred - mean

    # Number the values of all attributes in one sequence, and find each prompt's rows in it.
    values, rows = {}, {}
    row_count = 0
    for attribute, label in labels.items():
        values[attribute], value_index = label.cpu().long().unique(return_inverse=True)
        rows[attribute] = row_count + value_index  # (prompt,)
        row_count += len(values[attribute])

    # Least squares solves counts @ v = sums. Here sums[i] adds up the prompts that have value i,
    # and counts[i, j] is how many have both i and j. With a single attribute, counts is diagonal,
    # and so v[i] = sums[i] / counts[i, i], the conditional mean.
    sums = centred.new_zeros(row_count, a.shape[1])
    counts = centred.new_zeros(row_count, row_count)
    for i in rows.values():
        sums.index_add_(0, i, centred)
        for j in rows.values():
            counts.index_put_((i, j), centred.new_ones(()), accumulate=True)
    counts.diagonal().add_(1e-8)  # where several solutions fit equally well, take the smallest
    v = torch.linalg.solve(counts, sums)

    dtype = torch.promote_types(a.dtype, torch.float32)
    vectors = {}
    for attribute, i in rows.items():
        attribute_rows = i.unique()
        # A constant can move from one attribute's vectors to another's. Give each a mean of zero.
        offset = counts.diagonal()[attribute_rows] @ v[attribute_rows] / len(a)
        vectors[attribute] = (v[attribute_rows] - offset).to(a.device, dtype)
        values[attribute] = values[attribute].to(a.device)
    return Dictionary(mean.to(a.device, dtype), values, vectors)


def _check_activations(a: Tensor) -> None:
    if a.ndim != 2 or not len(a):
        raise ValueError(f"a must be (prompt, d), not {tuple(a.shape)}")
    if not a.isfinite().all():
        raise ValueError("the activations are not all finite")


def _check_labels(labels: dict[str, Tensor], prompt_count: int) -> None:
    """Any other shape would be broadcast, and give wrong numbers without an error."""
    for name, label in labels.items():
        if label.shape != (prompt_count,):
            shape = tuple(label.shape)
            raise ValueError(
                f"{prompt_count} prompts need {name} labels ({prompt_count},), not {shape}"
            )
        if label.is_floating_point() and (label % 1).any():
            raise ValueError(f"the {name} labels must be integers")


if __name__ == "__main__":
    torch.manual_seed(0)
    colours, shapes = 2 * torch.randn(5, 16), torch.randn(3, 16)
    truth = {"colour": torch.randint(5, (5000,)), "shape": torch.randint(3, (5000,))}
    data = colours[truth["colour"]] + shapes[truth["shape"]] + 0.1 * torch.randn(5000, 16)
    print("Each activation is a colour vector + a shape vector + noise. Let's change the colour.")
    fitted, recoloured = fit(data, truth), (truth["colour"] + 1) % 5
    target = colours[recoloured] + shapes[truth["shape"]]
    edited = fitted.edit(data, "colour", truth["colour"], recoloured)
    print(f"Distance to the target before the edit: {(data - target).norm(dim=1).mean():5.2f}")
    print(f"After it, little but the noise is left: {(edited - target).norm(dim=1).mean():5.2f}")
    print("Weights:", {name: round(fitted.weight(name, truth).mean().item(), 2) for name in truth})
