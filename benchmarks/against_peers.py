"""Time us and the public tools on the same work, taking turns, and print CSV.

SAE tasks are what the default run trains, in ms per SAE per step for the machine as a whole.
`capture` and `patch` are in ms per prompt. Every peer is timed in two layouts, with PyTorch's own
threads and with one worker for each core as we have, and gets the faster. Each row names the
fastest peer in fp32. A peer that is faster still in bf16 gets a row of its own. Every tool's
time goes to stderr, as does whatever the peers print. Name tasks as arguments to time only those.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import torch

# sparsify uses its Triton kernels wherever triton is installed, but they need a GPU.
os.environ["SPARSIFY_DISABLE_TRITON"] = "1"

with redirect_stdout(sys.stderr):
    import nnsight
    import sae_lens
    import sparsify
    from _dictionary_learning import make_dictionary_learning_step
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

import _project  # noqa: F401

import hooks
import ioi_data
import run_all
import sae
from support import parallel, training
from support.validation import resolve_settings

Job = tuple[Callable[[], Any], int]  # something to time, and how many units of work it does
SETTINGS, WORKERS = run_all.Settings(), parallel.get_worker_count()
GPT2, FEATURES, BATCH = SETTINGS.model, SETTINGS.features, SETTINGS.batch_size
D, STEPS, PROMPTS = 64, 100, 212
CSV = sys.stdout
PRECISIONS = {"fp32": False}  # and whether each is bf16
if sae.has_fast_bf16(torch.device("cpu")):
    PRECISIONS["bf16"] = True
PEER_BF16 = list(PRECISIONS.values())


def compare_timings(task: str, jobs: dict[str, Job]) -> None:
    """One round to warm up, then the median of three."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(4):
        for name, (job, units) in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - start) / units)
    ms = {name: statistics.median(values[1:]) for name, values in times.items()}
    print(task, {name: round(value, 3) for name, value in ms.items()}, file=sys.stderr)
    peers = sorted(ms.keys() - PRECISIONS.keys(), key=ms.__getitem__)
    fastest = next(name for name in peers if not name.endswith("bf16"))
    matches = [(precision, fastest) for precision in PRECISIONS]
    if peers[0] != fastest:
        matches.append(("bf16", peers[0]))
    for precision, peer in matches:
        our_ms = ms[precision]
        row = f"{task},{precision},{our_ms:.3f},{peer},{ms[peer]:.3f},{ms[peer] / our_ms:.2f}"
        print(row, file=CSV, flush=True)


def build_layout_jobs(name: str, work: list[Callable], units: int) -> dict[str, Job]:
    """The same pieces of work, one after another on all cores, or shared among workers."""
    return {
        name: (lambda: [piece() for piece in work], units),
        f"workers of {name}": (lambda: parallel.parallel_map(lambda piece: piece(), work), units),
    }


def run_peer_steps(batches: tuple, update: Callable, autocast: bool) -> None:
    """Peers get their batches ready-made, and no logging."""
    for step in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            update(batches[step % len(batches)])


def make_saelens_step(variant: str, k: int, bf16: bool) -> Callable:
    name = {"vanilla": "Standard", "gated": "Gated", "topk": "TopK"}[variant] + "TrainingSAE"
    extra = {"k": k} if variant == "topk" else {}
    model = getattr(sae_lens, name)(getattr(sae_lens, name + "Config")(D, FEATURES, **extra))
    config = SAETrainerConfig(10**8, BATCH, lr_end=3e-5, autocast=bf16, dead_feature_window=10**6)
    return SAETrainer(config, model, iter(())).step


def make_sparsify_step(k: int) -> Callable:
    """Its trainer runs a language model, so this is the trainer's inner loop alone."""
    model = sparsify.SparseCoder(D, sparsify.SparseCoderConfig(num_latents=FEATURES, k=k))
    adam = torch.optim.Adam(model.parameters())

    def update(batch: torch.Tensor) -> None:
        model.set_decoder_norm_to_unit_norm()
        model(batch).fvu.backward()
        model.remove_gradient_parallel_to_decoder_directions()
        adam.step()
        adam.zero_grad()

    return update


def build_sae_jobs(variant: str, a: torch.Tensor) -> dict[str, Job]:
    """We run run_all's own training, and pay for our set-up and shuffling."""
    jobs: dict[str, Job] = {}
    for precision, bf16 in PRECISIONS.items():
        changes: dict = {"steps": STEPS, "checkpoints": [1.0], "resampled": [], "device": "cpu"}
        settings = resolve_settings(
            replace(SETTINGS, precision="bf16" if bf16 else "fp32", **changes)
        )
        sweep = run_all.build_sweep(variant, settings)
        site_count = training.get_max_job_size(sweep, len(a))
        site_data = training.SiteData(a, origin=torch.zeros(D), basis=torch.eye(D))
        inputs = {str(index): site_data for index in range(site_count)}
        train = partial(run_all.train_sweep, sweep=sweep, progress=None)
        units = WORKERS * site_count * training.count_steps(sweep)
        jobs[precision] = partial(parallel.parallel_map, train, [inputs] * WORKERS), units

    ks = [int(sae.TopK.sweep[0])] * 4  # four SAEs; the other variants cost the same at any λ
    updates: dict[str, list[Callable]] = {}
    for bf16 in PEER_BF16:
        suffix = " bf16" if bf16 else ""
        updates["sae-lens" + suffix] = [make_saelens_step(variant, k, bf16) for k in ks]
        updates["dictionary-learning" + suffix] = [
            make_dictionary_learning_step(variant, D, FEATURES, k, "cpu") for k in ks
        ]
    if variant == "topk":  # sparsify has no other variant, and bf16 only on a GPU
        updates["sparsify"] = [make_sparsify_step(k) for k in ks]
    batches = a.split(BATCH)[:-1]
    for name, steps in updates.items():
        loops: list[Callable] = [
            partial(run_peer_steps, batches, s, name.endswith("bf16")) for s in steps
        ]
        jobs |= build_layout_jobs(name, loops, len(ks) * STEPS)
    return jobs


@torch.no_grad()
def nnsight_capture(model: Any, prompts: ioi_data.Prompts) -> None:
    """In batches, reading each module once, and stopping after the last one needed."""
    for start in range(0, len(prompts), 64):
        batch, modules = prompts[start : start + 64], {}  # type: ioi_data.Prompts, dict
        for kind, layer, head, at in batch.locate(ioi_data.SITES):
            modules.setdefault((layer, kind == "z"), []).append(
                (max(0, "qkv".find(kind)), head, at)
            )
        rows, values = torch.arange(len(batch)), []
        with model.trace({"input_ids": batch.tokens}, use_cache=False) as tracer:
            for (layer, is_z), requested in sorted(modules.items()):
                attn = model.transformer.h[layer].attn
                heads = (attn.c_proj.input if is_z else attn.c_attn.output).unflatten(
                    -1, (-1, 12, D)
                )
                values.extend([heads[rows, at, part, head] for part, head, at in requested])
            tracer.stop()
        assert len(values) == len(ioi_data.SITES)


@torch.no_grad()
def nnsight_patch(model: Any, cache: Any, tokens: torch.Tensor, sites: list, values: Any) -> None:
    """Only the last token runs; the keys and values of the others are cached."""
    with model.trace({"input_ids": tokens[:, -1:]}, cache=cache):
        for (_, layer, head, _), value in sorted(zip(sites, values), key=lambda pair: pair[0][1]):
            model.transformer.h[layer].attn.c_proj.input[:, 0, D * head : D * (head + 1)] = value
        model.lm_head.output[:, -1].argmax(-1).save()
    cache.crop(-1)


def build_model_jobs() -> dict[str, dict[str, Job]]:
    capture: dict[str, Job] = {}
    patch: dict[str, Job] = {}
    for precision in PRECISIONS:
        model, tokenizer = run_all.GPT2(replace(SETTINGS, device="cpu", precision=precision)).loaded
        prompts = ioi_data.sample(tokenizer, PROMPTS)
        tokens, sites = prompts.tokens, prompts.locate(ioi_data.CROSS_SECTIONS["nm_out"].sites)
        all_sites = prompts.locate(ioi_data.SITES)
        capture[precision] = (
            partial(hooks.capture, model, tokens, all_sites, map=parallel.parallel_map),
            PROMPTS,
        )
        values = hooks.capture(model, prompts.counterfactual("io").tokens, sites)
        clean = hooks.CleanRun(model, tokens, prompts.positions["END"])  # untimed, like a cache
        each_worker = partial(
            parallel.parallel_map, partial(clean.predict, sites), [values] * WORKERS
        )
        patch[precision] = each_worker, WORKERS * PROMPTS

    for bf16 in PEER_BF16:
        name, dtype = ("nnsight bf16", torch.bfloat16) if bf16 else ("nnsight", torch.float32)
        captures: list[Callable] = []
        patches: list[Callable] = []
        for worker in range(WORKERS):  # a model for each, since tracing puts hooks on it
            peer = nnsight.TransformersModel(
                GPT2, task="text-generation", dispatch=True, dtype=dtype
            )
            with torch.no_grad():
                cache = peer._module(tokens[:, :-1], logits_to_keep=1).cache
            captures.append(partial(nnsight_capture, peer, prompts[worker::WORKERS]))
            patches.append(partial(nnsight_patch, peer, cache, tokens, sites, values))
        capture |= build_layout_jobs(name, captures, PROMPTS)
        patch |= build_layout_jobs(name, patches, WORKERS * PROMPTS)
    return {"capture": capture, "patch": patch}


def main() -> None:
    print("task,precision,ours_ms,peer,peer_ms,ratio", file=CSV)
    a = torch.randn(4000, D, generator=torch.Generator().manual_seed(0))
    tasks = sys.argv[1:] or [*SETTINGS.variants, "capture", "patch"]
    for task in tasks:
        compare_timings(
            task,
            build_model_jobs()[task] if task in ("capture", "patch") else build_sae_jobs(task, a),
        )


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        main()
