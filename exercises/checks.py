"""A check for each exercise of steering.py. You don't need to read this file, and it has spoilers.

A check calls the learner's function on small seeded inputs, and compares the result with that of
the concept file. If they differ, it compares the result with those of common mistakes, to name one.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from transformers import GPT2Config, GPT2LMHeadModel

import editing
import hooks
import sae
import supervised

type Mistakes = Sequence[tuple[str, Tensor]]  # a diagnosis, and the result that it explains

LAYER_COUNT = 3
HEAD_COUNT = 4
D_HEAD = 8
VOCABULARY_SIZE = 50


class CheckError(Exception):
    """An answer is wrong. The message is the diagnosis."""


# ---- Calling and comparing ----


def call_answer(function: Callable, *arguments: Any) -> Any:
    """Call `function` on copies of the tensor arguments, which it must not modify."""
    copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
    result = function(*copies)
    for index, (value, copy) in enumerate(zip(arguments, copies)):
        if isinstance(value, Tensor) and not torch.equal(value, copy):
            name = list(inspect.signature(function).parameters)[index]
            raise CheckError(f"the argument `{name}` was modified in place")
    if result is None:
        raise CheckError("returned None: is a `return` missing?")
    return result


def compute_tensor(function: Callable, *arguments: Any) -> Tensor:
    """`call_answer` for a function that must return a float32 tensor."""
    result = call_answer(function, *arguments)
    if not isinstance(result, Tensor):
        raise CheckError(f"expected a tensor, but the result has type {type(result).__name__}")
    if result.dtype != torch.float32:
        raise CheckError(f"expected dtype torch.float32, but the result has {result.dtype}")
    return result


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4)


def check_shape(actual: Tensor, expected: Tensor, axes: str) -> None:
    if actual.shape != expected.shape:
        raise CheckError(
            f"expected shape {axes} = {tuple(expected.shape)}, not {tuple(actual.shape)}"
        )


def reject_mistakes(actual: Tensor, mistakes: Mistakes) -> None:
    for diagnosis, mistaken in mistakes:
        if is_close(actual, mistaken):
            raise CheckError(diagnosis)


def check_result(actual: Tensor, expected: Tensor, axes: str, mistakes: Mistakes) -> None:
    """Unless `actual` is `expected`, name the mistake, the shape, or the first wrong element."""
    if is_close(actual, expected):
        return
    reject_mistakes(actual, mistakes)
    check_shape(actual, expected, axes)
    index = tuple((~torch.isclose(actual, expected, atol=1e-4)).nonzero()[0].tolist())
    element = f"the element at {axes} = {index}" if index else "the result"
    raise CheckError(f"{element} is {actual[index]:.4f}, but {expected[index]:.4f} is expected")


def check_gradients(actual: Tensor, expected: Tensor, inputs: dict[str, Tensor]) -> None:
    for name, tensor in inputs.items():
        gradient = None
        if actual.requires_grad:
            (gradient,) = torch.autograd.grad(
                actual.sum(), tensor, retain_graph=True, allow_unused=True
            )
        (expected_gradient,) = torch.autograd.grad(expected.sum(), tensor, retain_graph=True)
        if gradient is None or not is_close(gradient, expected_gradient):
            raise CheckError(
                f"the values are right, but the gradient with respect to `{name}` is not: "
                "detach(), item(), no_grad() and torch.tensor() all stop gradients"
            )


# ---- Exercises 1 and 2: hooks ----


def build_model_and_tokens() -> tuple[GPT2LMHeadModel, Tensor]:
    """A tiny random GPT-2, and tokens (prompt, position) for it."""
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY_SIZE,
        n_embd=HEAD_COUNT * D_HEAD,
        n_layer=LAYER_COUNT,
        n_head=HEAD_COUNT,
        initializer_range=0.3,  # large enough that each head changes the logits
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    return model, torch.randint(VOCABULARY_SIZE, (2, 5))


def get_c_proj(model: GPT2LMHeadModel, layer: int) -> torch.nn.Module:
    return model.get_submodule(f"transformer.h.{layer}.attn.c_proj")


def read_layer(model: GPT2LMHeadModel, tokens: Tensor, layer: int) -> Tensor:
    """The input of the layer's attn.c_proj, (prompt, position, d_model)."""
    return torch.cat(
        [hooks.read_head(model, tokens, layer, head) for head in range(HEAD_COUNT)], dim=-1
    )


def check_hook_removal(function: Callable, *arguments: Any) -> None:
    """Call function(model, tokens, *arguments) with valid tokens, then with invalid ones."""
    model, tokens = build_model_and_tokens()

    def count_hooks() -> int:
        # PyTorch has no public list of a module's hooks.
        modules = [module for name, module in model.named_modules() if ".attn." in name]
        return sum(len(each._forward_pre_hooks) + len(each._forward_hooks) for each in modules)

    function(model, tokens, *arguments)
    if count_hooks():
        raise CheckError("a hook is left registered, so it would run in every later forward pass")
    with suppress(Exception):
        function(model, tokens + VOCABULARY_SIZE, *arguments)  # the embedding raises IndexError
    if count_hooks():
        raise CheckError("a hook is not removed after an exception: use try/finally, or `with`")


def check_read_head(function: Callable) -> None:
    for layer, head in [(1, 2), (2, 1), (0, 3)]:
        model, tokens = build_model_and_tokens()
        expected = hooks.read_head(model, tokens, layer, head)
        z = read_layer(model, tokens, layer)
        projected = get_c_proj(model, layer)(z)
        columns = slice(head * D_HEAD, (head + 1) * D_HEAD)
        wrong_slice = f"wrong head slice: head {head} has columns {columns.start}:{columns.stop}"
        mistakes = [
            ("this is the output of c_proj, which mixes the heads", projected[..., columns]),
            ("this is all heads, concatenated: select the columns of `head`", z),
            ("this is the last position only: return every position", expected[:, -1]),
            (f"d_head is hard-coded as 64, but is {D_HEAD} in this model", z[..., :0]),
            (f"{wrong_slice}, which are contiguous", z[..., head::HEAD_COUNT]),
        ]
        for window in z.unfold(-1, D_HEAD, 1).unbind(-2):
            mistakes.append((f"{wrong_slice} when d_head is {D_HEAD}", window))
        for other in range(LAYER_COUNT):
            other_z = hooks.read_head(model, tokens, other, head)
            mistakes.append((f"this is layer {other}, but `layer` is {layer}", other_z))
        actual = compute_tensor(function, model, tokens, layer, head)
        check_result(actual, expected, "(prompt, position, d_head)", mistakes)
    check_hook_removal(function, 1, 2)


def compute_patched_logits(
    model: GPT2LMHeadModel, tokens: Tensor, heads: list[tuple[int, int]], values: Tensor
) -> Tensor:
    sites = [("z", layer, head, tokens.shape[1] - 1) for layer, head in heads]
    with hooks.patching(model, sites, values):
        return model(tokens).logits[:, -1]


def check_single_patch(function: Callable, layer: int, head: int) -> None:
    """Patch one head. If the logits are wrong, diagnose from the input that c_proj received."""
    model, tokens = build_model_and_tokens()
    values = torch.randn(1, len(tokens), D_HEAD)
    expected = compute_patched_logits(model, tokens, [(layer, head)], values)
    clean_logits = model(tokens).logits[:, -1]
    clean_z = read_layer(model, tokens, layer)
    received = [clean_z]
    c_proj = get_c_proj(model, layer)
    with c_proj.register_forward_hook(lambda module, inputs, output: received.append(inputs[0])):
        actual = compute_tensor(function, model, tokens, [(layer, head)], values)
    check_shape(actual, expected, "(prompt, vocabulary)")
    if is_close(actual, expected):
        return

    if is_close(actual, clean_logits):
        raise CheckError("the patch has no effect: does the hook run, and return the new tensor?")
    z = received[-1]
    changed = ~torch.isclose(z, clean_z, atol=1e-4)  # (prompt, position, d_model)
    if not changed.any():
        raise CheckError(f"the input of attn.c_proj in layer {layer} is unchanged: patch that")
    positions = changed.any(dim=(0, 2)).nonzero()[:, 0].tolist()
    if positions != [tokens.shape[1] - 1]:
        raise CheckError(f"positions {positions} changed: patch the last position only")
    columns = changed.any(dim=(0, 1)).nonzero()[:, 0].tolist()
    if columns != list(range(head * D_HEAD, (head + 1) * D_HEAD)):
        raise CheckError(f"wrong head slice: columns {columns} changed for head {head}")
    mistakes = [
        ("`values` is added to z, but must replace it", clean_z[:, -1, columns] + values[0])
    ]
    check_result(z[:, -1, columns], values[0], "z's (prompt, d_head)", mistakes)
    raise CheckError("the patch is right, but these are not the logits at the last position")


def check_patch_heads(function: Callable) -> None:
    check_single_patch(function, layer=1, head=2)

    model, tokens = build_model_and_tokens()
    heads = [(0, 3), (2, 0), (2, 1)]
    values = torch.randn(len(heads), len(tokens), D_HEAD)
    expected = compute_patched_logits(model, tokens, heads, values)
    late_binding = (
        "every hook uses the last head and value: a closure reads a loop variable when it is "
        "called, so bind the variable with functools.partial"
    )
    variants = [
        (late_binding, [(0, 1), (2, 1)], [2, 2]),
        ("only the first head is patched", heads[:1], [0]),
        ("only the last head is patched: patch all heads in one forward pass", heads[2:], [2]),
        ("only one head of each layer is patched", [(0, 3), (2, 1)], [0, 2]),
    ]
    mistakes = [
        (diagnosis, compute_patched_logits(model, tokens, patched_heads, values[indices]))
        for diagnosis, patched_heads, indices in variants
    ]
    actual = compute_tensor(function, model, tokens, heads, values)
    try:
        check_result(actual, expected, "(prompt, vocabulary)", mistakes)
    except CheckError as error:
        raise CheckError(f"one head works, but with heads={heads}, {error}") from None
    check_hook_removal(function, heads, values)


# ---- Exercises 3 to 5: features ----


def check_mean_differences(function: Callable) -> None:
    torch.manual_seed(0)
    for labels in (torch.tensor([2, 0, 0, 1, 0, 2, 0]), torch.tensor([1, 0, 1])):
        a = torch.randn(len(labels), 4) + 3
        counts = labels.bincount()[:, None]  # unequal, to distinguish two overall means
        expected = supervised.fit(a, {"label": labels}).vectors["label"]
        means = expected + a.mean(0)
        other_means = (a.sum(0) - counts * means) / (len(a) - counts)
        mistakes = [
            ("the overall mean is not subtracted", means),
            ("the sign is reversed", -expected),
            ("the overall mean is over prompts, not over the values' means", means - means.mean(0)),
            ("the overall mean must be a vector (d,), not a scalar", means - a.mean()),
            ("the overall mean must include the value's own prompts", means - other_means),
            ("a value's activations are summed, not averaged", counts * means - a.mean(0)),
            ("a value's activations are summed, not averaged", counts * expected),
            ("the features must not be normalised", F.normalize(expected)),
        ]
        actual = compute_tensor(function, a, labels, len(counts))
        check_result(actual, expected, "(value, d)", mistakes)


def build_topk_sae(k: int) -> tuple[sae.TopK, Tensor]:
    """An SAE with random weights, and activations (prompt, d) for it."""
    torch.manual_seed(0)
    autoencoder = sae.TopK(4, 6, k)
    for parameter in autoencoder.parameters():
        torch.nn.init.normal_(parameter)
    return autoencoder, torch.randn(12, 4)


def check_encode_topk(function: Callable) -> None:
    for k in (2, 5):  # 5 of the 6 features, so that some of the k largest are negative
        autoencoder, a = build_topk_sae(k)
        W_enc, b_dec = autoencoder.W_enc, autoencoder.b_dec
        expected = autoencoder.encode(a)
        pre = (a - b_dec) @ W_enc
        mistakes = [
            ("`b_dec` is not subtracted from `a`", autoencoder.encode(a + b_dec)),
            ("`b_dec` is added to `a`, not subtracted", autoencoder.encode(a + 2 * b_dec)),
            ("these are the k values alone: return every feature", expected.topk(k).values),
            (f"more than k = {k} features are active: topK is not applied", pre.relu()),
        ]
        for diagnosis, scores, axis in [
            ("negative coefficients are kept: apply a ReLU", pre, 1),
            ("topK is by absolute value, but must be by signed value", pre.abs(), 1),
            ("topK is along the prompt axis, but must be along the feature axis", pre, 0),
            ("the k smallest pre-activations are kept, not the largest", -pre, 1),
        ]:
            kept = pre * (scores.argsort(axis, descending=True).argsort(axis) < k)
            mistakes += [(diagnosis, kept), (diagnosis, kept.relu())]
        actual = compute_tensor(function, a, W_enc, b_dec, k)
        check_result(actual, expected, "(prompt, feature)", mistakes)
        check_gradients(actual, expected, {"W_enc": W_enc, "b_dec": b_dec})


def check_reconstruction_loss(function: Callable) -> None:
    autoencoder, a = build_topk_sae(k=2)
    W_dec, b_dec = autoencoder.W_dec, autoencoder.b_dec
    f = autoencoder.encode(a).detach().requires_grad_()
    a_hat = autoencoder.decode(f)
    expected = sae.squared_error(a, a_hat)
    prompt_count, d = a.shape
    mistakes = [
        ("the error is averaged over the d coordinates, but must be summed", expected / d),
        ("the error is summed over prompts, but must be averaged", expected * prompt_count),
        ("the axes are swapped: sum over d, average over prompts", expected * prompt_count / d),
        ("`b_dec` is not added to the reconstruction", sae.squared_error(a, a_hat - b_dec)),
        ("`b_dec` is subtracted, not added", sae.squared_error(a, a_hat - 2 * b_dec)),
        ("the distance is not squared", (a - a_hat).norm(dim=1).mean()),
        ("a topK SAE has no sparsity penalty", expected + f.sum(1).mean()),
    ]
    actual = compute_tensor(function, a, f, W_dec, b_dec)
    check_result(actual, expected, "scalar", mistakes)
    check_gradients(actual, expected, {"f": f, "W_dec": W_dec, "b_dec": b_dec})


# ---- Exercises 6 and 7: editing ----


def list_greedy_mistakes(
    a: Tensor, a_target: Tensor, f: Tensor, f_target: Tensor, W_dec: Tensor
) -> Mistakes:
    """Each mistake's result, (prompt, d), from editing.agnostic with altered arguments."""

    def run_edit(start: Tensor, removable: Tensor, addable: Tensor, u: Tensor = W_dec) -> Tensor:
        return editing.apply(start, editing.agnostic(start, a_target, removable, addable, u), u)

    def run_optional_step(start: Tensor, removable: Tensor, addable: Tensor) -> Tensor:
        return select_nearest([start, run_edit(start, removable, addable)])

    def select_nearest(candidates: list[Tensor]) -> Tensor:
        stacked = torch.stack(candidates)  # (candidate, prompt, d)
        return stacked[(stacked - a_target).norm(dim=2).argmin(0), torch.arange(len(a))]

    def keep_largest(coefficients: Tensor) -> Tensor:
        return coefficients * (coefficients == coefficients.amax(1, keepdim=True))

    zeros = torch.zeros_like(f)
    removed, added = run_edit(a, f, zeros), run_edit(a, zeros, f_target)
    exchange = editing.agnostic(a, a_target, f, f_target, W_dec)
    source_beta = f.gather(1, exchange.added[:, None])[:, 0]
    source_where_active = f.clamp(min=1e-9) * f_target.sign()
    ranks = f.argsort(1, descending=True).argsort(1)
    pairs = [run_edit(a, f * (ranks == rank), f_target) for rank in range(int(f[0].sign().sum()))]
    optional_removal = run_optional_step(a, f, zeros)
    inactive = "inactive features are considered, so a step that increases the distance is skipped"
    source = "the addition uses the source's coefficient in `f`, not the one in `f_target`"
    largest = "features are chosen by their coefficient, not by the distance to `a_target`"
    return [
        ("no feature is added", removed),
        ("no feature is removed", added),
        ("the addition is chosen before the removal", run_edit(added, f, zeros)),
        ("the addition is chosen without the removal applied", removed + added - a),
        ("this is the best pair, but the edit is greedy: remove first", select_nearest(pairs)),
        (inactive, run_optional_step(optional_removal, zeros, f_target)),
        (inactive, run_optional_step(removed, zeros, f_target)),
        (inactive, run_edit(optional_removal, zeros, f_target)),
        (source, run_edit(a, f, f)),
        (source, run_edit(a, f, source_where_active)),
        (source, editing.apply(a, exchange._replace(beta=source_beta), W_dec)),
        (source, editing.apply(a, exchange._replace(beta=exchange.alpha), W_dec)),
        (largest, run_edit(a, keep_largest(f), keep_largest(f_target))),
        (largest, run_edit(a, keep_largest(f), f_target)),
        ("directions are not scaled by coefficients", run_edit(a, f.sign(), f_target.sign())),
        (
            "the rows of `W_dec` must not be normalised",
            run_edit(a, f, f_target, F.normalize(W_dec)),
        ),
    ]


def check_greedy_edit(function: Callable) -> None:
    torch.manual_seed(0)
    W_dec = torch.randn(6, 6)  # invertible, so a result determines the features that changed
    is_active = torch.rand(2, 200, 6).argsort(2) < 3  # 3 of the 6 features
    f, f_target = (0.5 + torch.rand(2, 200, 6)) * is_active
    a = f @ W_dec + torch.randn(200, 6)  # with a reconstruction error, which the edit must keep
    a_target = f_target @ W_dec + torch.randn(200, 6)
    exchange = editing.agnostic(a, a_target, f, f_target, W_dec)
    expected = editing.apply(a, exchange, W_dec)
    results = [compute_tensor(function, *row, W_dec) for row in zip(a, a_target, f, f_target)]
    for row, result in enumerate(results):
        check_shape(result, expected[row], "(d,)")
    for row, result in enumerate(results):
        if not is_close(result, expected[row]):
            mistakes = list_greedy_mistakes(a, a_target, f, f_target, W_dec)
            reject_mistakes(torch.stack(results), mistakes)
            raise CheckError(
                f"expected feature {exchange.removed[row]} removed and feature "
                f"{exchange.added[row]} added, for\nf = {f[row]}\nf_target = {f_target[row]}\n"
                f"but the result is a + c @ W_dec, with\nc = {(result - a[row]) @ W_dec.inverse()}"
            )

    zeros = torch.zeros_like(f)
    for name, coefficients in {"f": (zeros, f_target), "f_target": (f, zeros)}.items():
        expected = editing.apply(a, editing.agnostic(a, a_target, *coefficients, W_dec), W_dec)
        requirement = f"if `{name}` has no active feature, only that step must be skipped"
        for expected_row, *arguments in zip(expected, a, a_target, *coefficients):
            try:
                result = compute_tensor(function, *arguments, W_dec)
            except Exception as error:
                raise CheckError(f"{requirement}, but the call failed: {error}") from error
            if not is_close(result, expected_row):
                raise CheckError(requirement)


def check_score_edit(function: Callable) -> None:
    torch.manual_seed(0)
    # Each pair of these three agrees on a different number of prompts.
    predicted = torch.tensor([0, 1, 2, 3, 4, 0, 1, 2])
    ground_truth = torch.tensor([0, 1, 2, 3, 4, 1, 2, 3])
    answers = torch.tensor([0, 1, 3, 4, 0, 0, 2, 3])
    edited_logits = 2 * F.one_hot(predicted) + torch.rand(8, 5)
    ground_truth_logits = 2 * F.one_hot(ground_truth) + torch.rand(8, 5)
    result = call_answer(function, edited_logits, ground_truth_logits, answers)
    try:
        accuracy, answer_rate = (torch.tensor(float(score)) for score in result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CheckError(f"expected two floats, (accuracy, answer rate), not {result}") from error

    def compute_agreement(first: Tensor, second: Tensor) -> Tensor:
        return torch.tensor(editing.accuracy(first, second)[0])

    expected_accuracy = compute_agreement(predicted, ground_truth)
    expected_rate = compute_agreement(predicted, answers)
    ground_truth_rate = compute_agreement(ground_truth, answers)
    mistakes = [
        ("accuracy is scored against the right answer, not the ground truth", expected_rate),
        ("accuracy compares the ground truth with `answers`, not with the edit", ground_truth_rate),
        ("accuracy is a count, but must be a fraction", expected_accuracy * len(answers)),
        ("accuracy is a percentage, but must be a fraction", expected_accuracy * 100),
        ("accuracy is 0: compare the likeliest tokens, not the logits", torch.tensor(0.0)),
    ]
    if not is_close(accuracy, expected_accuracy):
        reject_mistakes(accuracy, mistakes)
    if not is_close(accuracy, expected_accuracy) or not is_close(answer_rate, expected_rate):
        raise CheckError(
            f"expected accuracy {expected_accuracy:.3f} and answer rate {expected_rate:.3f}, "
            f"not {accuracy:.3f} and {answer_rate:.3f}, for\n"
            f"edited predictions       {predicted.tolist()}\n"
            f"ground-truth predictions {ground_truth.tolist()}\n"
            f"answers                  {answers.tolist()}"
        )


CHECKS = {
    "read_head": check_read_head,
    "patch_heads": check_patch_heads,
    "compute_mean_differences": check_mean_differences,
    "encode_topk": check_encode_topk,
    "compute_reconstruction_loss": check_reconstruction_loss,
    "apply_greedy_edit": check_greedy_edit,
    "score_edit": check_score_edit,
}
