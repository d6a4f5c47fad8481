"""Time a step of the paper's schedule for 55 SAEs on a GPU, beside a peer, and print CSV.

The peer is dictionary-learning, which trains one SAE after another. Name variants as arguments to
time only those.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import _project  # noqa: F401
import torch
from _dictionary_learning import make_dictionary_learning_step
from torch import Tensor

import sae

SITE_COUNT, D, FEATURES, BATCH_SIZE, SPARSITY = 55, 64, 512, 512, 3
type Step = Callable[[], Any]


def build_step(variant: str, x: Tensor, capturable: bool, compile: bool) -> Step:
    model = sae.Parallel([sae.build_sae(variant, D, FEATURES, SPARSITY).cuda() for _ in x])
    model.capturable = capturable
    recipe = sae.Recipe(80_000, BATCH_SIZE, learning_rate=3e-4, compile=compile)
    steps = sae.optimize(model, x, recipe, rngs=[])
    for _ in range(5):  # these compile and record
        next(steps)
    return partial(next, steps)


def build_peer_step(variant: str, x: Tensor) -> Step:
    updates = [make_dictionary_learning_step(variant, D, FEATURES, SPARSITY, "cuda") for _ in x]

    def take_step() -> None:
        for update, batch in zip(updates, x[:, :BATCH_SIZE]):
            update(batch)

    return take_step


def print_step_times(variant: str, steps: dict[str, Step]) -> None:
    """The median of three rounds."""
    for name, take_step in steps.items():
        step_count = 2 if name == "dictionary-learning" else 200
        milliseconds = []
        for _ in range(3):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(step_count):
                take_step()
            torch.cuda.synchronize()
            milliseconds.append(1000 * (time.perf_counter() - start) / step_count)
        print(f"{variant},{name},{statistics.median(milliseconds):.3f}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    print("variant,step,ms")
    x = torch.randn(SITE_COUNT, 20_000, D, device="cuda")
    for variant in sys.argv[1:] or ("vanilla", "gated", "topk"):
        steps = {
            "eager": build_step(variant, x, capturable=False, compile=False),
            "graph": build_step(variant, x, capturable=True, compile=False),
            "compiled graph": build_step(variant, x, capturable=True, compile=True),
            "dictionary-learning": build_peer_step(variant, x),
        }
        print_step_times(variant, steps)


if __name__ == "__main__":
    main()
