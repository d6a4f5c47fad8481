"""A run's output directory: its name, its config.json, and writes that destroy no user data.

A directory holds one set of settings and one set of results. Under "files", config.json has the
digest of each file that was written there, so a file that a user added or edited is recognized.
"""

import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from support import files, parallel, tables, training
from support.cache import hash_values
from support.errors import UsageError
from support.model import GPT2
from support.saved_saes import SavedSAEs

FORMAT = "3"
RUNS_DIRECTORY = Path("runs")
OUTPUT_NAMES = """
saes saes.csv edits.csv examples.csv checkpoints.csv select.safetensors edit.safetensors
figure2.safetensors report.md overview.png figure1.png figure2.png figure3.png
""".split()


# ---- Reading ----


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    config = files.read_json(path)
    if config.get("format") not in ("1", "2", FORMAT) or "settings" not in config:
        raise UsageError(f"{path} is not the config of a run in format 1, 2 or {FORMAT}")
    return config


def read_settings(directory: Path, fields: Iterable[str]) -> dict[str, Any]:
    """The stored values of `fields`, migrated to the current format."""
    config = read_config(directory)
    stored = config["settings"]
    if config["format"] == "1":
        sweeps = {"topk": stored["k"], "jumprelu": stored["l0"]}
        stored |= {
            "sweeps": {name: sweeps.get(name, stored["l1"]) for name in stored["variants"]},
            "batch_size": stored["batch"],
            "learning_rate": stored["rate"],
            "betas": (0.9, stored["beta2"]),
            "magnitude_penalty": stored["caution"],
        }
    return {name: stored[name] for name in fields if name in stored}


def serialize_settings(settings: Any) -> dict[str, Any]:
    """As they read back from config.json."""
    return json.loads(json.dumps(asdict(settings)))


def get_sae_path(directory: Path, site: str, variant: str) -> Path:
    return directory / "saes" / f"{variant}_{site}.safetensors"


def open_saes(directory: Path, sites: list[str], variants: Iterable[str]) -> SavedSAEs:
    if not (directory / "saes").is_dir():
        raise UsageError(f"{directory} has no saes/ directory: make a run with python run_all.py")
    paths = {
        (s, variant): get_sae_path(directory, s, variant) for variant in variants for s in sites
    }
    for path in paths.values():
        files.load_tensors(path)  # rejects a missing or corrupt file
    return SavedSAEs(paths)


# ---- Before the experiment ----


def get_default_prefix(settings: Any) -> str:
    return f"{settings.preset}-{hash_values(serialize_settings(settings))[:6]}"


def validate_directory(directory: Path, settings: Any) -> None:
    """Reject a directory that holds another run, or files with a run's names but no run."""
    if not (directory / "config.json").exists():
        if conflicts := [name for name in OUTPUT_NAMES if (directory / name).exists()]:
            raise UsageError(
                f"{directory} has no config.json, so a run would overwrite {', '.join(conflicts)}: "
                "pick another --out"
            )
        return
    config, current = read_config(directory), serialize_settings(settings)
    if config["format"] != FORMAT:
        raise UsageError(
            f"{directory} holds a run in format {config['format']}: pick another --out"
        )
    stored = config["settings"]
    differences = [
        f"{name} = {stored.get(name)} (now {value})"
        for name, value in current.items()
        if stored.get(name) != value
    ]
    if differences:
        raise UsageError(
            f"{directory} holds a run with {', '.join(differences)}: pick another --out"
        )


def claim_directory(directory: Path, settings: Any) -> None:
    """Create config.json. Of two concurrent runs with different settings, the second fails."""
    validate_directory(directory, settings)
    config = {"format": FORMAT, "settings": serialize_settings(settings)}
    files.write_if_absent(directory / "config.json", files.serialize_json(config))
    validate_directory(directory, settings)


def prepare_run(directory: Path | None, settings: Any, gpt2: GPT2, cache: Path) -> None:
    """Claim `directory`, clean up after killed runs, and refill a deleted cache with saved SAEs."""
    if directory:
        validate_directory(directory, settings)
        _ = gpt2.model  # an invalid model must not leave a directory behind
        claim_directory(directory, settings)
    earlier_runs = RUNS_DIRECTORY.glob(f"{get_default_prefix(settings)}-*")
    files.remove_temp_files(cache)
    for each in [directory] if directory else earlier_runs:
        files.remove_temp_files(each)
        files.remove_temp_files(each / "saes")
        for path in each.glob("saes/*.safetensors"):
            key = files.read_metadata(path).get("cache_key")
            if key and not training.get_cache_path(cache, key).exists():
                files.link_or_copy(path, training.get_cache_path(cache, key))


# ---- After the experiment ----


def save_results(directory: Path | None, settings: Any, results: Any) -> Path:
    """Write tables and SAEs to `directory`, or to one that is named after them. Returns it."""
    contents = tables.serialize_results(results)
    sae_checksums = [files.read_metadata(path)["checksum"] for path in results.saes.paths.values()]
    csv_contents = [content for name, content in contents.items() if name.endswith(".csv")]
    digest = hash_values(sae_checksums, csv_contents)
    directory = directory or RUNS_DIRECTORY / f"{get_default_prefix(settings)}-{digest[:8]}"
    if parallel.get_rank() > 0:
        return directory

    claim_directory(directory, settings)
    config = read_config(directory)
    if "results" not in config:
        config |= {"results": digest, **describe_environment(settings.device)}
        config |= {"schedules": results.schedules, "seconds": results.seconds, "task": results.task}
        files.write_atomic(directory / "config.json", files.serialize_json(config))
    elif config["results"] != digest:
        raise UsageError(
            f"{directory} holds different results, made by other code: pick another --out, or "
            "none. The work of this run is in the cache."
        )
    for (site, variant), cache_path in results.saes.paths.items():
        link_sae(cache_path, get_sae_path(directory, site, variant))
    write_outputs(directory, contents)
    return directory


def describe_environment(device: str) -> dict[str, Any]:
    cpu_name = torch.cpu.get_capabilities().get("cpu_name")
    hardware = f"{cpu_name}, {parallel.get_worker_count()} workers"
    if device.startswith("cuda"):
        hardware += f", {torch.cuda.get_device_name(device)}"
    versions = {package: version(package) for package in ("torch", "transformers")}
    return {"versions": {"python": platform.python_version(), **versions}, "hardware": hardware}


def link_sae(cache_path: Path, path: Path) -> None:
    if path.exists():
        if path.samefile(cache_path):
            return
        checksums = {files.read_metadata(each).get("checksum") for each in (path, cache_path)}
        if len(checksums) > 1 or files.load_if_valid(path) is None:
            files.back_up_file(path)
    files.link_or_copy(cache_path, path)


def write_outputs(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write {name: content}. A file that was not written here, or was edited since, is backed up.

    Only a run's directory records digests. Elsewhere, any file that differs is backed up.
    """
    try:
        config = read_config(directory)
    except UsageError:
        config = {}
    recorded = config.get("files", {})
    digests = {name: hash_values(content) for name, content in contents.items()}
    for name, content in contents.items():
        path = directory / name
        existing = hash_values(path.read_bytes()) if path.is_file() else None
        if existing == digests[name]:
            continue
        if existing and existing != recorded.get(name):
            if name == "report.md" and recorded.get(name) == digests[name]:
                continue  # it has the user's notes, and there is nothing new to report
            files.back_up_file(path)
        files.write_atomic(path, content)
    if config.get("format") == FORMAT and recorded | digests != recorded:
        config["files"] = recorded | digests
        files.write_atomic(directory / "config.json", files.serialize_json(config))
