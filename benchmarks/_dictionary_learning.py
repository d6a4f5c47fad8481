"""The training step of dictionary-learning, a peer in both the CPU and the GPU benchmark."""

from collections.abc import Callable
from functools import partial

from dictionary_learning.trainers import GatedSAETrainer, StandardTrainer, TopKTrainer


def make_dictionary_learning_step(
    variant: str, d: int, features: int, k: int, device: str
) -> Callable:
    """A function that trains one new SAE on a batch (example, d). Only topK uses `k`."""
    kind = {"vanilla": StandardTrainer, "gated": GatedSAETrainer, "topk": partial(TopKTrainer, k=k)}
    trainer = kind[variant](
        steps=10**5, activation_dim=d, dict_size=features, layer=0, lm_name="", device=device
    )
    return partial(trainer.update, 1)
