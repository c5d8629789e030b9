"""Real writers are killed at every step, made to wait for each other, and denied rights."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from support import python

KILLED = [
    *("edit", "shards", "copy", "embedded", "moving out", "open", "first export", "export"),
    *("same graph", "empty", "ctrl_c", "kills_without_locks"),
]
PAIR = ["m.onnx", "m.onnx.data"]
EXPECTED = {
    "turns": 4,
    "turns_without_locks": 4,
    "edits_at_once": 8,
    "orphan_keeps_no_lock": ["m"],
    "closed_parent": ["2", [*PAIR, "real.onnx"]],
    "closed_folder": [True, True, PAIR],
    "closed_folder_and_sigterm": [True, False, PAIR],
    "closed_folder_and_full_disk": [0, True],
    # The rights of the old group do not go to the writer's.
    "foreign_file": [[False, "0o666"] if os.getuid() == 0 else [True, "0o676"], [True, "0o676"]],
}


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    """One process makes all the checks, each in a child of its own."""
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    # A disk would make each of the thousands of renames wait.
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path_factory.mktemp("writers")
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        done = python(
            Path(__file__).with_name("writers.py"),
            folder,
            *[*KILLED, "old_model_without_its_data", *EXPECTED],
            env={"PYTHONPATH": os.pathsep.join(path)},
        )
    results = dict(map(json.loads, done.stdout.splitlines()))
    return lambda check: results[check] if check in results else pytest.fail(done.stderr)


@pytest.mark.parametrize("scene", KILLED)
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(scene, result_of):
    old, new = result_of(scene)
    assert old > 5
    assert new > 1


def test_an_old_model_that_has_lost_its_data_never_gets_the_new(result_of):
    assert result_of("old_model_without_its_data") > 20


@pytest.mark.parametrize("check", EXPECTED)
def test_turns_and_rights(check, result_of):
    assert result_of(check) == EXPECTED[check]
