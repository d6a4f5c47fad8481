"""Seven exercises that go from one hook to a steered sentence.

Work in a copy, since the test suite expects the stubs. Replace each `raise NotImplementedError`
with your code, in any order, and run it:

    cp exercises/steering.py exercises/my_steering.py
    python exercises/my_steering.py      # check all seven; if they pass, steer GPT-2 with them
    python exercises/my_steering.py 4    # check exercise 4 only

A check reports "pass", "not started", or what is wrong. docs/tutorial.md explains the terms, and
each docstring names the function that has the solution. Don't modify arguments in place.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
lazy from transformers import GPT2LMHeadModel


def read_head(model: GPT2LMHeadModel, tokens: Tensor, layer: int, head: int) -> Tensor:
    """Exercise 1. Run the model, and return one head's output z, (prompt, position, d_head).

    `tokens` is (prompt, position). The input of `model.transformer.h[layer].attn.c_proj` is the
    concatenation of all the layer's heads, each `model.config.n_embd // model.config.n_head` wide.
    `module.register_forward_pre_hook(hook)` calls `hook(module, inputs)` before the module runs,
    with its inputs as a tuple. Leave no hook registered, even if the forward pass raises.

    Tutorial section 3. Solution: `hooks.read_head`.
    """
    raise NotImplementedError


def patch_heads(
    model: GPT2LMHeadModel, tokens: Tensor, heads: list[tuple[int, int]], values: Tensor
) -> Tensor:
    """Exercise 2. Run the model with some heads' z overwritten at the last position.

    `heads` lists (layer, head) pairs, and `values[i]`, (prompt, d_head), replaces the z of
    `heads[i]`. Return the logits at the last position, (prompt, vocabulary). What a pre-hook
    returns replaces the module's inputs. Leave no hook registered, even if the forward pass raises.
    Several heads may share a layer. `contextlib.ExitStack` can remove any number of hooks.

    Tutorial section 3. Solution: `hooks.patching`.
    """
    raise NotImplementedError


def compute_mean_differences(a: Tensor, labels: Tensor, value_count: int) -> Tensor:
    """Exercise 3. Return a supervised feature for each value of an attribute, (value, d).

    `a` is (prompt, d). `labels` is (prompt,), and contains every integer in range(value_count).
    A value's feature is how the mean activation of its prompts differs from that of all prompts.

    Tutorial section 4. Solution: `supervised.fit`.
    """
    raise NotImplementedError


def encode_topk(a: Tensor, W_enc: Tensor, b_dec: Tensor, k: int) -> Tensor:
    """Exercise 4. Return a topK SAE's coefficients f, (prompt, feature).

    `a` is (prompt, d), `W_enc` is (d, feature) and `b_dec` is (d,). Centre `a` on `b_dec`, and
    project it with `W_enc`. Each prompt keeps its k largest pre-activations, if they are positive.
    All its other coefficients are 0. Training needs the gradient of the result.

    Tutorial section 5. Solution: `sae.TopK.encode`.
    """
    raise NotImplementedError


def compute_reconstruction_loss(a: Tensor, f: Tensor, W_dec: Tensor, b_dec: Tensor) -> Tensor:
    """Exercise 5. Decode f, and return a topK SAE's loss as a scalar tensor.

    `a` is (prompt, d), `f` is (prompt, feature), `W_dec` is (feature, d) and `b_dec` is (d,).
    The loss is the squared Euclidean distance from a prompt's activation to its reconstruction,
    averaged over prompts. Training needs the gradient of the result.

    Tutorial sections 1 and 5. Solution: `sae.SAE.decode` and `sae.squared_error`.
    """
    raise NotImplementedError


def apply_greedy_edit(
    a: Tensor, a_target: Tensor, f: Tensor, f_target: Tensor, W_dec: Tensor
) -> Tensor:
    """Exercise 6. Return one prompt's activation after the agnostic edit, (d,).

    `a` and `a_target` are (d,), and their coefficients `f` and `f_target` are (feature,). A feature
    contributes its coefficient times its row of `W_dec`, (feature, d), whose norm need not be 1.
    First remove the contribution of one feature that is active in `f`. Then add that of one that
    is active in `f_target`. Each step chooses the result with the least Euclidean distance to
    `a_target`, and is skipped only if it has no active feature to choose.

    Tutorial section 6. Solution: `editing.agnostic` and `editing.apply`.
    """
    raise NotImplementedError


def score_edit(
    edited_logits: Tensor, ground_truth_logits: Tensor, answers: Tensor
) -> tuple[float, float]:
    """Exercise 7. Return the edit's accuracy, as the paper defines it, and its answer rate.

    The logits are (prompt, vocabulary), under the edit and under the ground-truth patch.
    `answers`, (prompt,), is the token that correctly completes each counterfactual. The answer
    rate is the fraction of prompts on which the edited model predicts that token.

    Tutorial section 3. Solution: `editing.accuracy`.
    """
    raise NotImplementedError


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from exercises import runner

    torch.set_printoptions(precision=2, sci_mode=False)
    sys.exit(runner.run_exercises(sys.modules[__name__], sys.argv[1:]))
