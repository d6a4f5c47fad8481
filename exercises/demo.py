"""Steer a sentence on GPT-2 small with the seven functions of steering.py, here `submission`.

The concept files supply only the model, the training activations and the training loop.
"""

from typing import Any

import torch
from torch import Tensor

import hooks
import ioi_data
import sae

SENTENCE = "Then, {} and John went to the park. John gave a book to"
NAMES = ["Mary", "Alice", "Tom", "Sarah", "David"]  # the original IO, then the targets
SITES = ioi_data.CROSS_SECTIONS["nm_out"].sites
HEADS = [(layer, head) for _, layer, head, _ in map(ioi_data.parse_site, SITES)]


def steer_sentence(submission: Any) -> None:
    """Edit the IO of SENTENCE to each of the other NAMES, and print the predictions."""
    print(f"Steering GPT-2 with your functions, at the {len(HEADS)} name movers.", flush=True)
    model, tokenizer = hooks.load_gpt2()
    name_tokens = torch.tensor(ioi_data.word_tokens(tokenizer, NAMES))
    train = ioi_data.sample(tokenizer, 12 * len(NAMES), seed=0, names=NAMES)
    a_train = hooks.capture(model, train.tokens, train.locate(SITES))  # (site, prompt, d_head)
    labels = (train.labels["io"][:, None] == name_tokens).nonzero()[:, 1]  # indices into NAMES

    # Row 0 is the original sentence, and the other rows are its counterfactuals.
    texts = [tokenizer.bos_token + SENTENCE.format(name) for name in NAMES]
    tokens = torch.tensor(tokenizer(texts).input_ids)
    z = torch.stack(
        [submission.read_head(model, tokens, layer, head)[:, -1] for layer, head in HEADS]
    )
    a_target = z[:, 1:]  # (site, target, d_head)
    a = z[:, :1].expand_as(a_target)

    patches = {
        "no edit": a,
        "ground truth": a_target,
        "mean difference": edit_with_means(submission, a_train, labels, a),
        "topK SAE": edit_with_saes(submission, a_train, a, a_target),
    }
    original = tokens[:1].repeat(len(NAMES) - 1, 1)
    logits = {
        method: submission.patch_heads(model, original, HEADS, values.contiguous())
        for method, values in patches.items()
    }

    print(f"\n{SENTENCE.format(NAMES[0])} ...\n")
    print_row("target IO", [*NAMES[1:], "accuracy", "answer rate"])
    for method, edited_logits in logits.items():
        predictions = [tokenizer.decode(token).strip() for token in edited_logits.argmax(1)]
        scores = submission.score_edit(edited_logits, logits["ground truth"], name_tokens[1:])
        print_row(method, predictions + [f"{score:.2f}" for score in scores])
    print("\nAn edit fails where it differs from the ground truth. With so few training prompts,")
    print("that also happens to correct code. To try other prompts, change SENTENCE and NAMES in")
    print("exercises/demo.py.")


def edit_with_means(submission: Any, a_train: Tensor, labels: Tensor, a: Tensor) -> Tensor:
    """At each site, replace the original name's supervised feature with each target's."""
    vectors = torch.stack(
        [submission.compute_mean_differences(at_site, labels, len(NAMES)) for at_site in a_train]
    )  # (site, name, d_head)
    return a - vectors[:, :1] + vectors[:, 1:]


def edit_with_saes(submission: Any, a_train: Tensor, a: Tensor, a_target: Tensor) -> Tensor:
    """At each site, train a topK SAE, and exchange one of its features for each target."""

    class ExerciseTopK(sae.TopK):
        def encode(self, a: Tensor) -> Tensor:
            return submission.encode_topk(a, self.W_enc, self.b_dec, int(self.sparsity))

        def loss(self, a: Tensor) -> Tensor:
            return submission.compute_reconstruction_loss(a, self.encode(a), self.W_dec, self.b_dec)

    stack = sae.train(a_train, "exercisetopk", 2, features=16, steps=100, names=SITES, bf16=False)
    edited = torch.empty_like(a_target)
    for site, trained in enumerate(stack):
        f, f_target = trained.encode(a[site]), trained.encode(a_target[site])
        for row in range(len(f)):
            edited[site, row] = submission.apply_greedy_edit(
                a[site, row], a_target[site, row], f[row], f_target[row], trained.W_dec
            )
    return edited


def print_row(title: str, cells: list[str]) -> None:
    print(f"{title:<16}" + "".join(f"{cell:<10}" for cell in cells).rstrip())
