"""The library respects and restores the calling process's environment and thread pools."""

import os
import threading

import numpy as np
from threadpoolctl import threadpool_info

import fmri_tcca
from fmri_tcca import parallel


def get_process_state():
    return {"environment": dict(os.environ), "numpy_error_handling": np.geterr(), "thread_pools": threadpool_info()}


def test_denoise_preserves_process_state(small_simulation):
    initial_state = get_process_state()
    fmri_tcca.denoise(small_simulation.bold, threads=2)
    assert get_process_state() == initial_state


def test_omp_num_threads_limits_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert parallel.count_available_cores() == 1


def test_overlapping_limits_restore_blas_threads():
    """The limit must last until the last thread exits, even if that thread was not the first to enter."""
    worker_entered = threading.Event()
    worker_released = threading.Event()

    def limit_until_released():
        with parallel.limit_threads(1):
            worker_entered.set()
            worker_released.wait()

    initial_pools = threadpool_info()
    worker = threading.Thread(target=limit_until_released)
    with parallel.limit_threads(1):
        worker.start()
        worker_entered.wait()
    limited_thread_counts = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    worker_released.set()
    worker.join()
    assert limited_thread_counts == {1}
    assert threadpool_info() == initial_pools
