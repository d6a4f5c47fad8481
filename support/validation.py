"""Validate `run_all.Settings` and fill in their automatic values, before any slow work."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

import ioi_data
import sae
from ioi_data import CrossSection
from support import parallel, training
from support.errors import UsageError

type Settings = Any  # run_all.Settings
COUNT_FIELDS = """
steps features batch_size names train_prompts selection_prompts test_prompts figure2_prompts
""".split()
MAX_COUNT = 10**9


def resolve_settings(settings: Settings) -> Settings:
    """`settings` with a concrete device, precision, sweeps and cross-sections."""
    validate_numbers(settings)
    validate_names("variants", settings.variants, sae.VARIANTS)
    validate_names("variants", settings.sweeps or settings.variants, sae.VARIANTS)
    validate_names("regimes", settings.regimes, ("agnostic", "aware", "blind"))
    validate_names("precisions", [settings.precision], ("auto", "fp32", "bf16"))
    if "agnostic" not in settings.regimes:
        raise UsageError("regimes must include agnostic, which chooses the SAEs of Figure 3")

    device = resolve_device(str(settings.device))
    precision = settings.precision
    if precision == "auto":
        precision = "bf16" if sae.has_fast_bf16(torch.device(device)) else "fp32"
    settings = replace(
        settings,
        model=str(settings.model),
        device=device,
        precision=precision,
        cross_sections=resolve_cross_sections(settings.cross_sections),
        sweeps={variant: resolve_sweep(settings, variant) for variant in settings.variants},
    )
    validate_memory(settings)
    return settings


def resolve_stored_settings(settings: Settings) -> Settings:
    """A stored run's settings, on a device and in a precision that this machine supports."""
    if get_device_error(settings.device):
        settings = replace(settings, device="cpu")
    if not sae.has_fast_bf16(torch.device(settings.device)):
        settings = replace(settings, precision="fp32")
    return replace(settings, cross_sections=resolve_cross_sections(settings.cross_sections))


def validate_numbers(settings: Settings) -> None:
    for name in COUNT_FIELDS:
        value = getattr(settings, name)
        if value is not None and not 1 <= value <= MAX_COUNT:
            label = f"--{name.replace('_', '-')}" if name in COUNT_FIELDS[:3] else name
            raise UsageError(f"{label} must be at least 1 and at most {MAX_COUNT:,}, not {value}")
    if settings.learning_rate is not None and not 0 < settings.learning_rate < math.inf:
        raise UsageError(f"--learning-rate must be above 0, not {settings.learning_rate}")
    if abs(settings.seed) >= 2**63:
        raise UsageError(f"--seed must fit in 64 bits, which {settings.seed} does not")


def validate_names(field: str, names: Iterable[str], known: Iterable[str]) -> None:
    if isinstance(names, str) or not names:
        raise UsageError(f"the {field} must be a list of at least one name, not {names!r}")
    for name in names:
        if name not in known:
            raise UsageError(f"{name!r} is not one of the {field}: {', '.join(known)}")


def resolve_sweep(settings: Settings, variant: str) -> list[float]:
    sweep = sorted(set(settings.sweeps.get(variant, sae.VARIANTS[variant].sweep)))
    if not sweep:
        raise UsageError(f"sweeps[{variant!r}] must have at least one value")
    for sparsity in reversed(sweep):
        try:
            sae.validate_sparsity(variant, settings.features, sparsity)
        except ValueError as error:
            raise UsageError(f"{variant}: {error}") from None
    return [float(sparsity) for sparsity in sweep]


def resolve_cross_sections(requested: Any) -> dict[str, CrossSection]:
    if not isinstance(requested, Mapping) or not requested:
        validate_names("cross_sections", requested, ioi_data.CROSS_SECTIONS)
        requested = {name: ioi_data.CROSS_SECTIONS[name] for name in requested}
    sections = {}
    for name, (attribute, sites) in requested.items():
        if not re.fullmatch(r"\w+", name):
            raise UsageError(f"a cross-section's name is letters, digits and _, unlike {name!r}")
        validate_names("attributes", [attribute], ("io", "pos"))
        if isinstance(sites, str) or not sites or len(set(sites)) < len(sites):
            raise UsageError(f"{name} needs a list of distinct sites, not {sites!r}")
        for site in sites:
            _, layer, head, _ = ioi_data.parse_site(site)
            if max(layer, head) > 11:
                raise UsageError(f"GPT-2 small has no {site}: its layers and heads are 0 to 11")
        sections[name] = CrossSection(attribute, list(sites))
    return sections


def resolve_device(device: str) -> str:
    if device != "auto":
        if error := get_device_error(device):
            raise UsageError(f"--device {device} is not available: {error}")
        return device
    if not torch.cuda.is_available():
        return "cpu"
    if error := get_device_error("cuda"):
        print(f"Using the CPU, because {error}")
        return "cpu"
    return "cuda"


def get_device_error(device: str) -> str | None:
    """Why `device` is unusable, or None if it works."""
    if device == "cpu":
        return None
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus:
        gpus.append("cuda")
    if torch.backends.mps.is_available():
        gpus.append("mps")
    if device not in gpus:
        return f"this machine has only {', '.join(['cpu', *gpus])}"
    try:
        (torch.ones(1, device=device) + 1).item()
    except RuntimeError as error:  # usually a GPU that is older than this build of torch supports
        return f"torch {torch.__version__} can't use this GPU ({str(error).splitlines()[0]})"
    return None


def validate_memory(settings: Settings) -> None:
    """Reject a number of features whose largest tensors exceed the physical memory."""
    if not hasattr(os, "sysconf"):  # Windows
        return
    site_count = len(ioi_data.sites_of(settings.cross_sections.values()))
    weight_copies = site_count * sum(len(sweep) for sweep in settings.sweeps.values())
    weight_bytes = weight_copies * training.WEIGHT_BYTES_PER_FEATURE
    coefficient_bytes = 2 * 4 * settings.train_prompts * parallel.get_worker_count()
    longest_sweep = max(len(sweep) for sweep in settings.sweeps.values())
    checkpoint_count = parallel.get_worker_count() * longest_sweep * len(settings.checkpoints)
    checkpoint_bytes = checkpoint_count * training.WEIGHT_BYTES_PER_FEATURE  # a site per worker
    required_bytes = settings.features * (weight_bytes + coefficient_bytes + checkpoint_bytes)
    if required_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        required = f"{required_bytes / 1e9:,.0f} GB"
        raise UsageError(f"--features {settings.features} needs about {required} of memory")
