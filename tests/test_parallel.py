import threading

import pytest
import torch

import sae
from support import parallel


def test_workers_each_use_one_core_and_keep_the_jobs_in_order(two_threads):
    threads = torch.get_num_threads()
    results = parallel.parallel_map(lambda job: (job, torch.get_num_threads()), range(20))
    assert results == [(job, 1) for job in range(20)] and torch.get_num_threads() == threads


def test_an_error_in_one_job_stops_the_others(monkeypatch):
    monkeypatch.setattr(parallel, "get_worker_count", lambda: 2)
    started = threading.Event()

    def job(endless):
        while endless:
            started.set()
            progress(1)
        started.wait()
        raise sae.TrainingDivergedError

    with pytest.raises(sae.TrainingDivergedError), parallel.progress_bar("test", 0) as progress:
        parallel.parallel_map(job, [True, False])
