"""Worker threads, torchrun ranks, progress bars and timing."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

CANCEL_EVENT = threading.Event()  # stops the workers after an error or Ctrl-C


def init_distributed(device: str) -> None:
    """Under torchrun, join the other ranks and select this rank's GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo", timeout=timedelta(days=7))
        if device in ("auto", "cuda") and torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: Any) -> list[Any]:
    """Every rank's `value`. All ranks must call this."""
    values = [value] * get_rank_count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def get_worker_count() -> int:
    return min(torch.get_num_threads(), 8)  # more would mostly wait for the GIL, and take memory


def parallel_map(function: Callable, jobs: Sequence, device: str = "cpu") -> list:
    """[function(job) for job in jobs], divided among torchrun's ranks and each rank's cores.

    PyTorch can split one operation among the cores, but ours are tiny, and all cores would wait
    for the slowest after each. So every core gets a thread, and whole jobs.
    """
    rank_count = get_rank_count()
    local_jobs = jobs[get_rank() :: rank_count]
    if device == "cpu":
        results = map_on_threads(function, local_jobs)
    else:
        results = [function(job) for job in local_jobs]
    by_rank = gather(results)
    return [by_rank[index % rank_count][index // rank_count] for index in range(len(jobs))]


def map_on_threads(function: Callable, jobs: Sequence) -> list:
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(get_worker_count(), initializer=init_worker_thread)
    try:
        futures = [pool.submit(function, job) for job in jobs]
        for future in as_completed(futures):
            future.result()  # raises a job's error as soon as there is one
        return [future.result() for future in futures]
    finally:
        CANCEL_EVENT.set()
        pool.shutdown(cancel_futures=True)
        CANCEL_EVENT.clear()
        torch.set_num_threads(thread_count)


def init_worker_thread() -> None:
    torch.get_num_threads()  # a new thread initializes on this call, which would undo the next
    torch.set_num_threads(1)


@contextmanager
def single_threaded() -> Iterator[None]:
    """Inside this block, rounding does not depend on the number of cores."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def progress_bar(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a callback that advances the bar, and that raises in a cancelled worker."""
    bar = tqdm(desc=name, total=total, leave=None, unit_scale=total > 1000, disable=not total)

    def advance(count: int) -> None:
        if CANCEL_EVENT.is_set():
            raise KeyboardInterrupt
        bar.update(count)

    with bar:
        yield advance


class StageTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.start_time = time.perf_counter()

    def end_stage(self, name: str) -> None:
        self.seconds[name] = round(time.perf_counter() - self.start_time, 1)
        self.start_time = time.perf_counter()
