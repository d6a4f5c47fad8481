"""SAE training behind the cache and the workers. Each (site, variant) is one file."""

import math
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sae
from support import files, parallel
from support.cache import hash_code, hash_values
from support.files import Tensors
from support.saved_saes import SavedSAEs

WEIGHT_BYTES_PER_FEATURE = 2 * 64 * 4  # an encoder column and a decoder row, in fp32


class SiteData(NamedTuple):
    a: Tensor  # (prompt, 64), the training activations
    origin: Tensor  # with `basis`, the head's coordinates
    basis: Tensor


class Sweep(NamedTuple):
    """Everything that decides how one variant is trained, at any site."""

    variant: str
    sparsities: Sequence[float]
    options: dict[str, Any]  # keywords of `sae.train`
    device: str
    keep_checkpoints: bool


type Sites = dict[str, SiteData]
type TrainFunction = Callable[[Sites, Sweep, Callable | None], list[sae.Stack]]  # one for each site


def load_or_train(
    train: TrainFunction, sites: Sites, sweeps: list[Sweep], cache: Path
) -> SavedSAEs:
    """Call `train` for each sweep, on the sites whose SAEs are not in the cache."""
    keys = parallel.gather(compute_keys(train, sites, sweeps))[0]
    paths = {(site, variant): get_cache_path(cache, key) for (site, variant), key in keys.items()}
    jobs = []
    if parallel.get_rank() == 0:
        for sweep in sweeps:
            missing = [s for s in sites if files.load_if_valid(paths[s, sweep.variant]) is None]
            max_size = get_max_job_size(sweep, len(next(iter(sites.values())).a))
            jobs += [(sweep, group) for group in split_sites(missing, max_size, sweep.device)]
    jobs = parallel.gather(jobs)[0]

    def run_job(job: tuple[Sweep, list[str]]) -> None:
        sweep, group = job
        stacks = train({site: sites[site] for site in group}, sweep, progress)
        for site, stack in zip(group, stacks):
            tensors, metadata = serialize_stack(stack, sites[site].a, sweep)
            metadata = metadata | {"cache_key": keys[site, sweep.variant]}
            content = files.serialize_tensors(tensors, metadata)
            files.write_atomic(paths[site, sweep.variant], content)

    total = sum(len(group) * count_steps(sweep) for sweep, group in jobs)
    with parallel.progress_bar("train", total) as progress:
        parallel.parallel_map(run_job, jobs, sweeps[0].device)
    return SavedSAEs(paths)


def serialize_stack(stack: sae.Stack, a: Tensor, sweep: Sweep) -> tuple[Tensors, dict[str, str]]:
    """The stack with its training curves, and without the checkpoints that nothing needs."""
    a = a[:512].to(sweep.device)
    steps = list(stack[0].checkpoints)
    curves = {"curve_step": torch.tensor(steps)}
    measures = [
        sae.measure(trained.checkpoints[step], a, basis=trained.basis)
        for step in steps
        for trained in stack
    ]
    for name in ("l0", "error"):
        values = torch.tensor([each[name].item() for each in measures])
        curves[f"curve_{name}"] = values.view(len(steps), len(stack))
    for trained in stack:
        trained.checkpoints.pop(sweep.options["steps"], None)  # that is the SAE itself
        if not sweep.keep_checkpoints:
            trained.checkpoints.clear()
    tensors, metadata = sae.serialize_sae(stack)
    return tensors | curves, metadata


# ---- Cache keys ----


def get_cache_path(cache: Path, key: str) -> Path:
    return cache / f"{Path(key).name}.safetensors"


def compute_keys(
    train: TrainFunction, sites: Sites, sweeps: list[Sweep]
) -> dict[tuple[str, str], str]:
    """The cache key of each (site, variant)."""
    shared_code = hash_code(train, sae, sys.modules[__name__])
    data_digests = {site: hash_values(data) for site, data in sites.items()}
    keys = {}
    for sweep in sweeps:
        classes = sae.VARIANTS[sweep.variant].__mro__
        user_classes = [c for c in classes if c.__module__ != "sae" and c not in sae.SAE.__mro__]
        code = [shared_code, hash_code(*user_classes)]
        sweep_digest = hash_values(sweep, code, run_probe(train, sweep))
        for site in sites:
            digest = hash_values(sweep_digest, data_digests[site])
            keys[site, sweep.variant] = f"{sweep.variant}_{site}-{digest}"
    return keys


def run_probe(train: TrainFunction, sweep: Sweep) -> Any:
    """The weights after a short run that has a warm-up, a resampling and a decay.

    The data is two tight clusters, so that some features die and are resampled.
    """
    rng = torch.Generator().manual_seed(0)
    centres = torch.randn(2, 64, generator=rng).repeat(32, 1)
    a = centres + 0.01 * torch.randn(64, 64, generator=rng)
    site = SiteData(a, origin=torch.zeros(64), basis=torch.eye(64))
    schedule = {"steps": 16, "learning_rate": 0.02, "warmup": 0.2, "checkpoints": [16]}
    schedule["resample_at"] = [0.5] if sweep.options["resample_at"] else []
    short = sweep._replace(sparsities=sweep.sparsities[-1:], options=sweep.options | schedule)
    try:
        with parallel.single_threaded():
            [stack] = train({"probe": site}, short, None)
            return serialize_stack(stack, a, short)
    except sae.TrainingDivergedError:  # the real schedule may still converge
        return uuid.uuid4().hex


# ---- Jobs ----


def count_steps(sweep: Sweep) -> int:
    """At one site."""
    return len(sweep.sparsities) * sweep.options["steps"]


def get_max_job_size(sweep: Sweep, prompt_count: int) -> int:
    """How many sites to train at once."""
    if not sae.VARIANTS[sweep.variant].vmaps:
        return 1
    features = sweep.options["features"]
    batch_size = min(sweep.options["batch_size"], prompt_count)
    if not sweep.device.startswith("cuda"):
        # Up to 8 fit the processor's cache. Fewer on a long schedule, so that a kill loses little.
        return max(1, min(8, 2 * 10**10 // (count_steps(sweep) * batch_size * features)))
    weight_copies = 5 + len(sweep.sparsities) * (len(sweep.options["checkpoints"]) + 1)
    bytes_per_feature = weight_copies * WEIGHT_BYTES_PER_FEATURE + 12 * 4 * batch_size
    bytes_per_site = features * bytes_per_feature + 4 * 4 * 64 * prompt_count
    free_bytes, _ = torch.cuda.mem_get_info(sweep.device)
    return max(1, free_bytes // (2 * parallel.get_rank_count() * bytes_per_site))


def split_sites(sites: list[str], max_size: int, device: str) -> list[list[str]]:
    """Groups of nearly equal size, and equally many for each worker, so that none is idle."""
    worker_count = parallel.get_rank_count()
    if device == "cpu":
        worker_count *= parallel.get_worker_count()
    round_count = math.ceil(len(sites) / max_size / worker_count)
    group_count = min(round_count * worker_count, len(sites))
    return [sites[index::group_count] for index in range(group_count)]
