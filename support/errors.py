"""Errors that end a command with one line. Any other exception keeps its traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

lazy import sae


class UsageError(Exception):
    """An invalid argument, or a file that the user must repair."""


@contextmanager
def command_context() -> Iterator[None]:
    """Wrap a script's `main`: configure the allocator, and report expected errors in one line."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages make large tensors cheaper
    try:
        yield
    except (UsageError, sae.TrainingDivergedError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command to resume.")
