"""Each exercise's check accepts the solution, and diagnoses the stub and plausible mistakes."""

import pkgutil
import re
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, python

import editing
import hooks
import sae
import supervised
from exercises import checks, demo, runner, steering

# ---- The solutions: adapters over the concept files ----


def patch_heads(model, tokens, heads, values):
    sites = [("z", layer, head, tokens.shape[1] - 1) for layer, head in heads]
    with hooks.patching(model, sites, values):
        return model(tokens).logits[:, -1]


def compute_mean_differences(a, labels, value_count):
    return supervised.fit(a, {"name": labels}).vectors["name"]


def encode_topk(a, W_enc, b_dec, k):
    return sae.TopK.encode(SimpleNamespace(W_enc=W_enc, b_dec=b_dec, sparsity=k), a)


def compute_reconstruction_loss(a, f, W_dec, b_dec):
    return sae.squared_error(a, sae.TopK.decode(SimpleNamespace(W_dec=W_dec, b_dec=b_dec), f))


def apply_greedy_edit(a, a_target, f, f_target, W_dec):
    exchange = editing.agnostic(a[None], a_target[None], f[None], f_target[None], W_dec)
    return editing.apply(a[None], exchange, W_dec)[0]


def score_edit(edited_logits, ground_truth_logits, answers):
    predicted = edited_logits.argmax(1)
    accuracy = editing.accuracy(predicted, ground_truth_logits.argmax(1))[0]
    return accuracy, editing.accuracy(predicted, answers)[0]


SOLUTIONS = {
    "read_head": hooks.read_head,
    "patch_heads": patch_heads,
    "compute_mean_differences": compute_mean_differences,
    "encode_topk": encode_topk,
    "compute_reconstruction_loss": compute_reconstruction_loss,
    "apply_greedy_edit": apply_greedy_edit,
    "score_edit": score_edit,
}


# ---- Answers as a learner writes them. Each is right unless `mistake` names a mistake. ----


def run_with_hooks(model, tokens, layer_hooks, mistake):
    with ExitStack() as stack:
        for layer, hook in layer_hooks:
            c_proj = model.transformer.h[layer].attn.c_proj
            if mistake == "output":
                handle = c_proj.register_forward_hook(lambda m, _, out, hook=hook: hook(m, [out]))
            else:
                handle = c_proj.register_forward_pre_hook(hook)
            if mistake != "no removal":
                stack.callback(handle.remove)
        cleanup = stack.pop_all() if mistake == "no finally" else stack
        logits = model(tokens).logits
        cleanup.close()
    return logits


def get_columns(model, head, mistake):
    d_head = 64 if mistake == "hard-coded" else model.config.n_embd // model.config.n_head
    start = head if mistake == "offset" else head * d_head
    return slice(start, start + d_head)


def attempt_read_head(model, tokens, layer, head, mistake):
    recorded = []
    layer = layer - 1 if mistake == "layer" else layer
    run_with_hooks(model, tokens, [(layer, lambda _, inputs: recorded.append(inputs[0]))], mistake)
    return recorded[0][..., get_columns(model, head, mistake)]


def attempt_patch_heads(model, tokens, heads, values, mistake):
    def write_value(index, module, inputs):
        index = -1 if mistake == "closure" else index
        columns = get_columns(model, heads[index][1], mistake)
        z = inputs[0].clone()
        if mistake == "all positions":
            z[:, :, columns] = values[index][:, None]
        elif mistake == "add":
            z[:, -1, columns] += values[index]
        else:
            z[:, -1, columns] = values[index]
        return None if mistake == "no return" else z

    layer_hooks = [(layer, partial(write_value, index)) for index, (layer, _) in enumerate(heads)]
    logits = run_with_hooks(model, tokens, layer_hooks, mistake)
    return logits[:, 0 if mistake == "first logits" else -1]


def attempt_mean_differences(a, labels, value_count, mistake):
    if mistake == "in place":
        a -= a.mean(0)
    means = torch.stack([a[labels == value].mean(0) for value in range(value_count)])
    offsets = {"uncentred": 0, "mean of means": means.mean(0), "scalar": a.mean(), "unknown": 1}
    return means - offsets.get(mistake, a.mean(0))


def attempt_encode_topk(a, W_enc, b_dec, k, mistake):
    pre = (a if mistake == "no bias" else a - b_dec) @ W_enc
    axis = 0 if mistake == "axis" else 1
    scores = pre.abs() if mistake == "absolute" else pre
    f = pre * torch.zeros_like(pre).scatter(axis, scores.topk(k, axis).indices, 1)
    f = f if mistake == "no relu" else f.relu()
    return f.detach() if mistake == "detach" else f


def attempt_reconstruction_loss(a, f, W_dec, b_dec, mistake):
    f = f.detach() if mistake == "detach" else f
    a_hat = f @ W_dec + (0 if mistake == "no bias" else b_dec)
    if mistake == "mse":
        return F.mse_loss(a_hat, a)
    loss = (a - a_hat).norm(dim=1).pow(1 if mistake == "norm" else 2).mean()
    return loss.item() if mistake == "item" else loss


def attempt_greedy_edit(a, a_target, f, f_target, W_dec, mistake):
    def list_changes(coefficients):
        indices = [i for i, value in enumerate(coefficients) if value or mistake == "inactive"]
        changes = [coefficients[i] * W_dec[i] for i in indices]
        return changes if mistake == "empty" else changes or [0]

    def take_step(start, changes):
        order = 1 if mistake == "L1" else 2
        candidates = [start + change for change in changes]
        return min(candidates, key=lambda candidate: (candidate - a_target).norm(order))

    removals = list_changes(-f)
    additions = list_changes(f if mistake == "source" else f_target)
    if mistake == "order":
        return take_step(take_step(a, additions), removals)
    if mistake == "independent":
        return take_step(a, removals) + take_step(a, additions) - a
    if mistake == "pairs":
        return take_step(a, [removal + addition for removal in removals for addition in additions])
    if mistake == "early return" and not f.any():
        return a
    return take_step(take_step(a, removals), additions)


def attempt_score_edit(edited_logits, ground_truth_logits, answers, mistake):
    predicted, ground_truth = edited_logits.argmax(1), ground_truth_logits.argmax(1)
    matches = predicted == (answers if mistake == "answers" else ground_truth)
    if mistake == "logits":
        matches = edited_logits == ground_truth_logits
    accuracy = matches.sum() if mistake == "count" else matches.float().mean()
    rate = ((ground_truth if mistake == "rate" else predicted) == answers).float().mean()
    return accuracy if mistake == "one score" else (accuracy, rate)


ATTEMPTS = {
    "read_head": attempt_read_head,
    "patch_heads": attempt_patch_heads,
    "compute_mean_differences": attempt_mean_differences,
    "encode_topk": attempt_encode_topk,
    "compute_reconstruction_loss": attempt_reconstruction_loss,
    "apply_greedy_edit": attempt_greedy_edit,
    "score_edit": attempt_score_edit,
}
DIAGNOSES = [
    ("read_head", "offset", "wrong head slice"),
    ("read_head", "hard-coded", "hard-coded as 64"),
    ("read_head", "output", "output of c_proj"),
    ("read_head", "layer", "this is layer 0, but `layer` is 1"),
    ("read_head", "no removal", "left registered"),
    ("read_head", "no finally", "not removed after an exception"),
    ("patch_heads", "offset", "wrong head slice"),
    ("patch_heads", "output", "input of attn.c_proj in layer 1 is unchanged"),
    ("patch_heads", "no return", "no effect"),
    ("patch_heads", "all positions", "last position only"),
    ("patch_heads", "add", "must replace it"),
    ("patch_heads", "closure", "closure reads a loop variable"),
    ("patch_heads", "first logits", "not the logits at the last position"),
    ("patch_heads", "no removal", "left registered"),
    ("patch_heads", "no finally", "not removed after an exception"),
    ("compute_mean_differences", "uncentred", "mean is not subtracted"),
    ("compute_mean_differences", "mean of means", "not over the values' means"),
    ("compute_mean_differences", "scalar", "not a scalar"),
    ("compute_mean_differences", "in place", "`a` was modified in place"),
    ("compute_mean_differences", "unknown", "the element at (value, d) = (0, 0) is"),
    ("encode_topk", "absolute", "by absolute value"),
    ("encode_topk", "axis", "along the prompt axis"),
    ("encode_topk", "no bias", "`b_dec` is not subtracted"),
    ("encode_topk", "no relu", "apply a ReLU"),
    ("encode_topk", "detach", "gradient with respect to `W_enc`"),
    ("compute_reconstruction_loss", "mse", "averaged over the d coordinates"),
    ("compute_reconstruction_loss", "no bias", "`b_dec` is not added"),
    ("compute_reconstruction_loss", "norm", "not squared"),
    ("compute_reconstruction_loss", "detach", "gradient with respect to `f`"),
    ("compute_reconstruction_loss", "item", "expected a tensor"),
    ("apply_greedy_edit", "order", "before the removal"),
    ("apply_greedy_edit", "independent", "without the removal"),
    ("apply_greedy_edit", "pairs", "best pair"),
    ("apply_greedy_edit", "inactive", "inactive features are considered"),
    ("apply_greedy_edit", "source", "source's coefficient"),
    ("apply_greedy_edit", "empty", "no active feature"),
    ("apply_greedy_edit", "early return", "only that step must be skipped"),
    ("apply_greedy_edit", "L1", "the result is a + c @ W_dec"),
    ("score_edit", "answers", "against the right answer, not the ground truth"),
    ("score_edit", "logits", "likeliest tokens, not the logits"),
    ("score_edit", "count", "must be a fraction"),
    ("score_edit", "rate", "answer rate 0.375, not 0.625 and 0.500"),
    ("score_edit", "one score", "expected two floats"),
]


@pytest.mark.parametrize("name", checks.CHECKS)
def test_a_check_accepts_the_solution_and_an_independent_answer(name):
    assert runner.run_check(name, SOLUTIONS[name]) == "pass"
    assert runner.run_check(name, partial(ATTEMPTS[name], mistake=None)) == "pass"


@pytest.mark.parametrize("name", checks.CHECKS)
def test_a_stub_is_not_started_and_names_its_solution(name):
    stub = getattr(steering, name)
    assert runner.run_check(name, stub) == "not started"
    references = re.findall(r"`([\w.]+)`", stub.__doc__.split("Solution:")[1])
    assert references and all(callable(pkgutil.resolve_name(each)) for each in references)


@pytest.mark.parametrize("name, mistake, diagnosis", DIAGNOSES)
def test_a_check_diagnoses_a_mistake(name, mistake, diagnosis):
    result = runner.run_check(name, partial(ATTEMPTS[name], mistake=mistake))
    assert result.startswith("FAIL") and diagnosis in result


def test_an_exception_is_reported_with_its_line_and_prevents_steering(capsys, monkeypatch):
    @torch.enable_grad()  # the line must be the answer's, not the decorator's
    def encode_transposed(a, W_enc, b_dec, k):
        return a @ W_enc.T

    monkeypatch.setattr(demo, "steer_sentence", pytest.fail)
    submission = SimpleNamespace(**SOLUTIONS | {"encode_topk": encode_transposed})
    assert runner.run_exercises(submission, []) == 1
    output = capsys.readouterr().out
    assert "4. encode_topk: FAIL: raised RuntimeError" in output
    assert re.search(r"at line \d+: return a @ W_enc.T", output) and "6 of 7 pass" in output


def test_the_script_checks_one_exercise_from_any_directory(tmp_path):
    process = python(ROOT / "exercises/steering.py", 4, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (1, "4. encode_topk: not started\n")


def test_an_unknown_exercise_number_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        runner.run_exercises(steering, ["8"])
    assert "invalid choice" in capsys.readouterr().err


def test_the_solutions_steer_gpt2(capsys, monkeypatch):
    called = set()

    def record_call(name, *arguments):
        called.add(name)
        return SOLUTIONS[name](*arguments)

    monkeypatch.setattr(runner, "run_check", lambda name, function: "pass")  # tested above
    submission = SimpleNamespace(**{name: partial(record_call, name) for name in SOLUTIONS})
    assert runner.run_exercises(submission, []) == 0
    assert called == set(SOLUTIONS)
    output = " ".join(capsys.readouterr().out.split())
    assert "no edit Mary Mary Mary Mary 0.00 0.00" in output
    assert "ground truth Alice Tom Sarah David 1.00 1.00" in output
    for method in ("mean difference", "topK SAE"):
        row = output.split(method)[1].split()
        assert row[0] == "Alice" and float(row[4]) >= 0.5
