import errno
import os
import stat
import tempfile
import threading

import pytest

from lowerkit._weights import stream
from lowerkit._weights.files import write_files
from support import file_size_limit, listing, output_of


def failing(error):
    def fetch():
        yield bytes(5 << 20)
        raise error

    return [stream.Payload("weight", 6 << 20, fetch)]


def test_a_new_file_follows_the_umask(tmp_path):
    old = os.umask(0o027)
    try:
        write_files({str(tmp_path / ("n" * 255)): [b"new"]})
    finally:
        os.umask(old)
    assert listing(tmp_path) == {"n" * 255: b"new"}
    assert stat.S_IMODE((tmp_path / ("n" * 255)).stat().st_mode) == 0o640


def test_a_symlink_is_followed_and_the_mode_kept(tmp_path):
    (real := tmp_path / "real").write_bytes(b"old")
    real.chmod(0o604)
    (link := tmp_path / "link").symlink_to("real")
    (dangling := tmp_path / "dangling").symlink_to("absent")
    write_files({str(link): [b"new"], str(dangling): [b"made"]})
    assert listing(tmp_path) == {
        "real": b"new",
        "link": b"new",
        "dangling": b"made",
        "absent": b"made",
    }
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o604


def test_a_pipe_is_written_straight(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()))
    reader.start()
    write_files({str(pipe): [bytes(1 << 20)]})
    reader.join()
    assert received == [bytes(1 << 20)]
    assert pipe.is_fifo()


def test_an_open_temporary_file_sees_the_content(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        write_files({file.name: [b"model"]})
        assert file.read() == b"model"


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(
    "old", [{}, {"data": b"old data", "model": b"old"}, {"data": b"", "model": b""}]
)
def test_a_failure_leaves_all_as_it_was(tmp_path, error, old):
    for name, content in old.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(error):
        write_files({str(tmp_path / "data"): [b"new"], str(tmp_path / "model"): failing(error)})
    assert listing(tmp_path) == old


@pytest.mark.parametrize("old", [{}, {"data": b"old data"}])
def test_a_failed_last_rename_undoes_the_first(tmp_path, old):
    for name, content in old.items():
        (tmp_path / name).write_bytes(content)

    def block_the_name():
        (tmp_path / "model").mkdir()
        yield b"new"

    model = [stream.Payload("model", 3, block_the_name)]
    with pytest.raises(IsADirectoryError):
        write_files({str(tmp_path / "data"): [b"new"], str(tmp_path / "model"): model})
    (tmp_path / "model").rmdir()
    assert listing(tmp_path) == old


@pytest.mark.parametrize("threads", [1, 4])
def test_a_child_forked_during_a_write_leaves_the_file_to_its_parent(tmp_path, threads):
    code = """
        import contextlib, itertools, os, pathlib, signal, sys
        import numpy as np
        import lowerkit
        from lowerkit._weights import files
        from lowerkit._weights import stream

        path, parent = pathlib.Path(sys.argv[1]), os.getpid()
        lowerkit.set_num_threads(int(sys.argv[2]))
        weight = np.arange(1 << 22, dtype=np.int32).reshape(2048, -1).T

        def fork(where):
            if where == place and not children:
                children.append(os.fork())
                if os.getpid() == parent:
                    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
                    return
                signal.alarm(20)
                if child_raises:
                    raise KeyError

        def fetch():
            fork("fetch")
            yield weight

        files.progress_bar = lambda *_: contextlib.nullcontext(lambda _: fork("progress"))
        for place, child_raises, old in itertools.product(
            ["progress", "fetch"], [True, False], [b"old", b""]
        ):
            children = []
            path.write_bytes(old)
            try:
                files.write_files({str(path): [weight, stream.Payload("w", weight.nbytes, fetch)]})
            except (KeyError, ValueError) as error:
                if os.getpid() == parent:
                    raise
                os._exit(7 if child_raises or "forked" in str(error) else 1)
            assert path.read_bytes() == 2 * weight.tobytes()
    """
    assert output_of(code, tmp_path / "model", threads).split() == ["7"] * 8
    assert os.listdir(tmp_path) == ["model"]


def test_errors_name_the_path(tmp_path):
    (old := tmp_path / "old").write_bytes(b"old")
    for path, number in [
        (tmp_path / "absent" / "model", errno.ENOENT),
        (tmp_path, errno.EISDIR),
        (f"{tmp_path}/new/", errno.EISDIR),
        ("/dev/full", errno.ENOSPC),
        (old, errno.EFBIG),
    ]:
        with file_size_limit(1 << 20), pytest.raises(OSError, match=os.strerror(number)) as caught:
            write_files({str(path): [bytes(2 << 20)]})
        assert caught.value.filename == str(path)
    assert listing(tmp_path) == {"old": b"old"}


def test_permissions_mean_what_they_mean_to_open():
    code = """
        import os, pathlib, tempfile, shutil
        from lowerkit._weights.files import write_files
        if os.getuid() == 0:
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as folder:
            file = pathlib.Path(folder, "model")
            file.write_bytes(b"old")
            file.chmod(0o444)
            try:
                write_files({str(file): [b"new"]})
            except PermissionError:
                print(file.read_text())
            file.chmod(0o644)
            os.chmod(folder, 0o555)
            write_files({str(file): [b"new"]})
            print(file.read_text(), os.listdir(folder))
    """
    assert output_of(code) == "old\nnew ['model']"
