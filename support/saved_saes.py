"""A run's SAE files, read on demand.

Checkpoints are most of a file, and only Figure 2 needs them. So they are read when asked for, and
only those of the last file stay in memory.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import sae


@lru_cache(maxsize=1)
def load_with_checkpoints(path: Path, mtime_ns: int) -> sae.Stack:
    """`mtime_ns` is only a cache key, so that a replaced file is read again."""
    return sae.load(path)


class SavedCheckpoints(Mapping):
    """step -> the SAE in one row of a stack's file."""

    def __init__(self, path: Path, row: int) -> None:
        self.path, self.row = path, row

    def read_checkpoints(self) -> dict[int, sae.Trained]:
        stack = load_with_checkpoints(self.path, self.path.stat().st_mtime_ns)
        return stack[self.row].checkpoints

    def __getitem__(self, step: int) -> sae.Trained:
        return self.read_checkpoints()[step]

    def __iter__(self) -> Iterator[int]:
        return iter(self.read_checkpoints())

    def __len__(self) -> int:
        return len(self.read_checkpoints())


class SavedSAEs(Mapping):
    """(site, variant) -> a `sae.Stack`, which is read from its file on first use."""

    def __init__(self, paths: dict[tuple[str, str], Path]) -> None:
        self.paths = paths
        self.stacks: dict[tuple[str, str], sae.Stack] = {}

    def __getitem__(self, key: tuple[str, str]) -> sae.Stack:
        if key not in self.stacks:
            stack = sae.load(self.paths[key], checkpoints=False)
            for row, trained in enumerate(stack):
                trained.checkpoints = SavedCheckpoints(self.paths[key], row)
            self.stacks[key] = stack
        return self.stacks[key]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)
