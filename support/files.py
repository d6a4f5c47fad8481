"""Atomic file writes: a path is always absent, unchanged or complete, even after a kill."""

import csv
import io
import itertools
import json
import os
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from support.errors import UsageError

type Tensors = dict[str, Tensor]
TEMP_FILE_PATTERN = "." + "[0-9a-f]" * 32 + ".tmp"


def create_atomic(path: Path, create_file: Callable[[Path], Any]) -> None:
    """Call create_file(temp_path), then rename temp_path to `path`."""
    temp_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        create_file(temp_path)
        if not temp_path.exists():  # a concurrent run has called `remove_temp_files`
            create_file(temp_path)
        temp_path.replace(path)
    except OSError as error:
        raise UsageError(f"could not write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            temp_path.unlink()


def write_atomic(path: Path, content: bytes) -> None:
    create_atomic(path, lambda temp_path: temp_path.write_bytes(content))


def write_if_absent(path: Path, content: bytes) -> None:
    """Of two processes that race to write `path`, the first wins."""

    def create_file(temp_path: Path) -> None:
        temp_path.write_bytes(content)
        with suppress(OSError):
            os.link(temp_path, path)  # unlike a rename, this never replaces a file
        if path.exists():
            raise FileExistsError

    try:
        create_atomic(path, create_file)
    except UsageError:
        if not path.exists():
            raise


def link_or_copy(source: Path, path: Path) -> None:
    """A hard link takes no space, and survives the deletion of `source`."""
    try:
        create_atomic(path, lambda temp_path: os.link(source, temp_path))
    except UsageError:  # for example, across file systems
        write_atomic(path, source.read_bytes())


def back_up_file(path: Path) -> None:
    """Rename NAME.EXT to the first unused NAME.backup-N.EXT."""
    candidates = (path.with_stem(f"{path.stem}.backup-{n}") for n in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    with suppress(FileNotFoundError):  # a concurrent run has renamed it already
        path.rename(backup_path)
        print(f"{path} is not as this program wrote it. Moved it to {backup_path.name}")


def remove_temp_files(directory: Path) -> None:
    """A killed process can't remove its temporary file, so the next one does."""
    for temp_path in directory.glob(TEMP_FILE_PATTERN):
        with suppress(OSError):
            temp_path.unlink()


# ---- Tensors, with a checksum in the metadata ----


def get_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def compute_checksum(tensors: Tensors) -> str:
    entries = [
        (name, list(tensor.shape), zlib.crc32(get_bytes(tensor)))
        for name, tensor in sorted(tensors.items())
    ]
    return str(zlib.crc32(repr(entries).encode()))


def serialize_tensors(tensors: Tensors, metadata: Mapping[str, str] | None = None) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksum = compute_checksum(tensors)
    return safetensors.torch.save(tensors, {**(metadata or {}), "checksum": checksum})


def read_metadata(path: Path) -> dict[str, str]:
    """A safetensors file's metadata, or {} if the file is missing or its header is corrupt."""
    with suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as file:
        return file.metadata() or {}
    return {}


def load_if_valid(path: Path) -> Tensors | None:
    """The file's tensors, or None if it is missing or corrupt."""
    with suppress(FileNotFoundError, SafetensorError), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}
        if (file.metadata() or {}).get("checksum") == compute_checksum(tensors):
            return tensors
    return None


def load_tensors(path: Path) -> Tensors:
    tensors = load_if_valid(path)
    if tensors is None:
        state = "corrupt" if path.exists() else "missing"
        raise UsageError(f"{path} is {state}: repeat the command that made it")
    return tensors


# ---- CSV and JSON ----


def serialize_csv(rows: Sequence[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(round(x, 5) if isinstance(x, float) else x for x in row.values())
    return text.getvalue().encode()


def serialize_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"could not read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a JSON object")
    return content
