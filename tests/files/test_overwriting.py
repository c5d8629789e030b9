"""What an old file hands on to the new one: its open handles, its owner and its attributes."""

import concurrent.futures
import errno
import os
import stat
import struct
import tempfile
import time
from unittest import mock

import pytest

from lowerkit._collector import collector_paused
from lowerkit._weights import files, stream, workspace
from lowerkit._weights.files import write_files
from lowerkit.onnx.dynamo_onnx_helper import DynamoOnnxHelper
from onnx_edit import kit
from support import file_size_limit, listing

ACL = "system.posix_acl_access"
ANYONE = 2**32 - 1
# The owner and one named user may read and write. The group and all others may not.
ENTRIES = (1, 6, ANYONE), (2, 6, 1234), (4, 0, ANYONE), (16, 6, ANYONE), (32, 0, ANYONE)
PRIVATE = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in ENTRIES)


def refusing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


def rights(path):
    facts = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return facts.st_uid, facts.st_gid, facts.st_mode, attributes


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("spelling", ["{name}", "/dev/fd/{number}", "/proc/self/fd/{number}"])
def test_each_write_reaches_an_open_file_and_its_name(spelling, has_links, tmp_path, monkeypatch):
    if not has_links:
        monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        for content in (b"first", b"the second", b"third", b""):
            write_files({spelling.format(name=file.name, number=file.fileno()): [content]})
            assert os.pread(file.fileno(), 99, 0) == content
            assert listing(tmp_path) == {os.path.basename(file.name): content}
            assert os.path.samestat(os.stat(file.name), os.fstat(file.fileno()))


def test_a_file_with_no_name_is_reached_by_its_descriptor(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        for content in (b"the first", b"second"):
            write_files({f"/dev/fd/{file.fileno()}": [content]})
            assert os.pread(file.fileno(), 99, 0) == content
    assert listing(tmp_path) == {}


def test_an_open_file_that_cannot_be_filled_stays_as_it_was(tmp_path, monkeypatch):
    (path := tmp_path / "m").write_bytes(b"old" * 99)
    monkeypatch.setattr(os, "dup", refusing(errno.EIO))  # after the last byte
    with open(path, "rb") as file:
        with pytest.raises(OSError, match="Input/output error"):
            write_files({str(path): [b"new"]})
        assert listing(tmp_path) == {"m": file.read()} == {"m": b"old" * 99}


def test_a_helper_outlives_the_overwriting_of_its_open_source(tmp_path):
    editor = DynamoOnnxHelper.load(path := kit.write(kit.weighty_model(), tmp_path / "m.onnx"))
    with open(path, "rb"):
        editor.fold_transpose_initializers(editor)
        editor.save(path)
    editor.save(tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == path.read_bytes()
    kit.assert_same(kit.results(path), kit.results(kit.weighty_model()))


def test_a_dropped_helper_frees_its_replaced_files_at_once(tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file")
    with collector_paused():
        editor, before = DynamoOnnxHelper.load(path), len(os.listdir("/proc/self/fd"))
        editor.fold_transpose_initializers(editor)
        editor.save(path)
        del editor
        assert len(os.listdir("/proc/self/fd")) == before


def test_owner_acl_and_attributes_are_kept(tmp_path):
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file")
    os.setxattr(tmp_path, "system.posix_acl_default", PRIVATE)
    data = tmp_path / "m.onnx.data"
    os.setxattr(path, ACL, PRIVATE)
    os.setxattr(data, "user.origin", b"run 7")  # and no ACL, though a new file would get one
    if os.getuid() == 0:
        os.chown(data, 1234, 4321)
    before, editor = (rights(path), rights(data)), DynamoOnnxHelper.load(path)
    editor.fold_transpose_initializers(editor)
    editor.save(path)
    assert (rights(path), rights(data)) == before
    editor.save(tmp_path / "new.onnx")
    assert os.getxattr(tmp_path / "new.onnx", ACL) == PRIVATE


def test_an_acl_that_cannot_be_copied_gives_the_group_nothing(tmp_path, monkeypatch):
    (path := tmp_path / "m").write_bytes(b"old")
    os.setxattr(path, ACL, PRIVATE)
    monkeypatch.setattr(os, "setxattr", refusing(errno.ENOTSUP))
    write_files({str(path): [b"new"]})
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)


def test_a_disk_with_no_room_for_a_second_copy_of_the_data_will_do(tmp_path, monkeypatch):
    def clone(*arguments, real=files._clone):
        with file_size_limit(100), pytest.raises(OSError, match="too large"):
            real(*arguments)
        refusing(errno.ENOSPC)()

    monkeypatch.setattr(files, "_clone", clone)
    path = kit.write(kit.weighty_model(), tmp_path / "m.onnx", "one file")
    editor = DynamoOnnxHelper.load(path)
    editor.fold_transpose_initializers(editor)
    editor.save(path)
    assert [file.stat().st_nlink for file in tmp_path.iterdir()] == [1, 1]
    kit.assert_same(kit.results(path), kit.results(kit.weighty_model()))


def test_threads_take_turns_and_one_may_write_within_its_own_turn(tmp_path):
    path, events = str(tmp_path / "m"), []

    def write(number):
        def fetch():
            events.append(number)
            write_files({path: [b"inner"]})
            time.sleep(0.01)
            events.append(number)
            yield b"outer"

        write_files({path: [stream.Payload("w", 5, fetch)]})

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert events[::2] == events[1::2]
    assert listing(tmp_path) == {"m": b"outer"}


def test_what_holds_no_lock_goes_only_when_it_is_old(tmp_path, monkeypatch):
    """A writer on another machine whose file system has no locks, and a file of release 0.1."""
    (folder := tmp_path / ".lowerkit-00000000-00000000-1-00000000").mkdir()
    (folder / "lock").write_bytes(bytes(2))
    (tmp_path / ".lowerkit-0123456789abcdef.tmp").touch()
    (tmp_path / ".lowerkit-notes").touch()
    write_files({str(tmp_path / "m"): [b"new"]})
    assert len(os.listdir(tmp_path)) == 4
    monkeypatch.setattr(workspace, "_IDLE_SECONDS", -1)
    write_files({str(tmp_path / "m"): [b"new"]})
    assert listing(tmp_path) == {"m": b"new", ".lowerkit-notes": b""}


@pytest.fixture
def large_folder(tmp_path, monkeypatch):
    """After one listing, it gives this process 100 turns without another."""
    monkeypatch.setattr(workspace, "_NAMES_PER_TURN", 1)
    for number in range(100):
        (tmp_path / str(number)).write_bytes(b"old")
    return tmp_path


def test_overwriting_each_file_of_a_folder_lists_it_once(large_folder):
    with mock.patch.object(os, "listdir", wraps=os.listdir) as listdir:
        for number in range(100):
            write_files({str(large_folder / str(number)): [b"new"]})
    assert listdir.call_args_list.count(mock.call(str(large_folder))) == 1
    assert listing(large_folder) == dict.fromkeys(map(str, range(100)), b"new")


@pytest.mark.parametrize("links", ["work", "are refused", "were left by a dead writer"])
def test_threads_take_turns_in_a_large_folder(large_folder, monkeypatch, links):
    monkeypatch.setattr(workspace, "_LONGEST_PAUSE_SECONDS", 0.02)
    path, events = str(large_folder / "0"), []
    with files.turn(path):
        [flag] = filter(os.path.islink, large_folder.iterdir())
    if links == "are refused":
        monkeypatch.setattr(os, "symlink", refusing(errno.EPERM))
    elif links != "work":
        flag.symlink_to("gone")

    def write(number):
        with files.turn(path):
            events.append(number)
            time.sleep(0.002)
            events.append(number)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(12)))
    assert events[::2] == events[1::2]
    assert len(os.listdir(large_folder)) == 100


def test_a_dead_writers_link_goes_with_a_save_to_another_path(tmp_path):
    for key in "01":
        (tmp_path / f".lowerkit-{key * 8}").symlink_to("gone")
    write_files({str(tmp_path / "m"): [b"new"]})
    assert os.listdir(tmp_path) == ["m"]
