"""Time the imported functions at two sizes, ten times apart, and print CSV."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import _project  # noqa: F401
import torch

import editing
import hooks
import ioi_data
import sae
import supervised


def print_timing(task: str, job: Callable, unit_count: int, unit: str) -> None:
    start = time.perf_counter()
    job()
    milliseconds = 1000 * (time.perf_counter() - start) / unit_count
    print(f"{task},{milliseconds:.3g},ms per {unit}", flush=True)


def time_training() -> None:
    """Each time includes set-up and resampling, spread over the steps."""
    for d, steps in (64, 300), (768, 40):
        for example_count in 2000, 20_000:
            a = torch.randn(example_count, d)
            for variant in None, "vanilla", "topk":
                task = f"train {variant or 'default'} SAE of d={d} on {example_count} examples"
                print_timing(task, partial(sae.train, a, variant, steps=steps), steps, "step")


def time_editing() -> None:
    trained = sae.train(torch.randn(2000, 64), "topk", steps=50)
    for count in 20_000, 200_000:
        a, a_target = torch.randn(2, count, 64)
        f, f_target = trained.encode(a), trained.encode(a_target)
        labels = torch.randint(216, (count,))
        jobs: dict[str, Callable] = {
            "editing.agnostic": partial(editing.agnostic, a, a_target, f, f_target, trained.W_dec),
            "editing.interpret": partial(editing.interpret, f, labels),
            "sae.measure": partial(sae.measure, trained, a),
            "supervised.fit": partial(supervised.fit, a, {"name": labels}),
        }
        for name, job in jobs.items():
            print_timing(f"{name} on {count} prompts", job, count // 1000, "1000 prompts")


def time_hooks(model_name: str) -> None:
    """In fp32, on random tokens, so that no prefix is shared."""
    model, _ = hooks.load_model(model_name)
    layer = 3 * model.config.num_hidden_layers // 4
    for count in 20, 200:
        tokens = torch.randint(1000, 40_000, (count, 19))
        for kind, head in ("z", 0), ("mlp", None), ("resid", None):
            sites = [(kind, layer, head, 18)]
            label = f"{kind} of {model.config.model_type} on {count} prompts"
            capture = partial(hooks.capture, model, tokens, sites)
            print_timing(f"capture {label}", capture, count, "prompt")
            values = torch.randn(1, count, hooks.HookPoint(model, sites[0]).width)
            patch = partial(hooks.run_patches, model, tokens, 18, [(sites, values)] * 10)
            print_timing(f"clean pass and 10 patches of {label}", patch, count, "prompt")


def main() -> None:
    print("task,time,unit")
    torch.manual_seed(0)
    command = [sys.executable, Path(sae.__file__).with_name("run_all.py"), "--help"]
    print_timing("--help", partial(subprocess.run, command, stdout=subprocess.DEVNULL), 1, "call")
    time_editing()  # first, since it also warms up training
    time_training()
    time_hooks("openai-community/gpt2")
    time_hooks("HuggingFaceTB/SmolLM2-135M-Instruct")
    _, tokenizer = hooks.load_gpt2()
    sample = partial(ioi_data.sample, tokenizer, 200_000)
    print_timing("sample 200000 prompts", sample, 200, "1000 prompts")


if __name__ == "__main__":
    main()
