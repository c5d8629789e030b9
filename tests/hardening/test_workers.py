"""Threads and worker processes give the bytes of a single one."""

import concurrent.futures
import multiprocessing
import sys
import threading
import traceback

import pytest
import torch

import lowerkit
from hardening import worker
from hardening.jobs import JOBS
from support.hosts import TARGETS
from support.onnx_files import Computed, layers, traced_bytes

NAMES = list(JOBS)
PATIENCE = 200


@pytest.fixture
def runs(tmp_path):
    lowerkit.patch()
    lowerkit.set_num_threads(2)
    return {name: JOBS[name].make(tmp_path) for name in NAMES}


def results_of(runs):
    return {name: run() for name, run in runs.items()}


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()))
    child.start()
    theirs.close()
    try:
        assert ours.poll(PATIENCE), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def test_two_threads(runs):
    runs = {name: run for name, run in runs.items() if JOBS[name].is_for_threads}
    expected, interval = results_of(runs), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            for name, run in runs.items():
                futures = [pool.submit(run) for _ in range(2 if JOBS[name].is_slow else 10)]
                assert all(future.result() == expected[name] for future in futures), name
            mixed = {name: pool.submit(run) for name, run in runs.items()}
            assert {name: future.result() for name, future in mixed.items()} == expected
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.sweep
def test_forked_and_spawned_workers(runs, tmp_path):
    """The spawned one also patches before the hosts are imported."""
    (folder := tmp_path / "spawned").mkdir()
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        spawned = pool.submit(worker.patch_then_import_and_run, NAMES, folder)
        expected = results_of(runs)
        results, statuses = spawned.result(PATIENCE)
    assert results == expected
    for target in TARGETS:
        status = statuses[target]
        assert (status.state, status.fallbacks) == ("active", 0), target
        assert bool(status.calls) == (target != "onnx_fixes"), target  # no job needs a fix
    assert in_a_fork(lambda: results_of(runs)) == expected


def test_a_fork_while_another_thread_exports_does_not_hang():
    """torch takes that export for the child's own, and says so."""
    inside, may_leave = threading.Event(), threading.Event()

    def wait(model, x):
        inside.set()
        may_leave.wait(PATIENCE)
        return x + 1

    def export():
        try:
            return traced_bytes(*layers())
        except AssertionError:
            return traceback.format_exc()

    lowerkit.patch("onnx")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(traced_bytes, Computed(wait), (torch.ones(1),))
        inside.wait(PATIENCE)
        try:
            assert "in_onnx_export" in in_a_fork(export)
        finally:
            may_leave.set()
    assert future.result()
