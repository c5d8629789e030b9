"""Writers that are killed, stopped or short of rights. A process without torch forks them cheaply.

Run with a folder and the names of checks. It prints the result of each.
"""

import contextlib
import errno
import fcntl
import gc
import io
import itertools
import json
import mmap  # noqa: F401 (NumPy wants it late, when Python's own folder may be out of reach)
import os
import resource
import shutil
import signal
import stat
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lowerkit import _cli
from lowerkit._weights import files
from lowerkit.onnx._editor.edits import batch
from lowerkit.onnx._editor.storage import sources
from lowerkit.onnx._file import skeleton
from support.steps import at_each_step

NOBODY = 65534
FOLD = [("fold_transpose_initializers", [])]
sources._CLOCK_TICK_SECONDS = 0


def model_of(scale=1):
    """Any two with one size load with each other's data, and then differ from both."""
    values = np.arange(1024, dtype="f4").reshape(32, 32) * scale
    weights = [numpy_helper.from_array(values + n, name) for n, name in enumerate("wv")]
    nodes = [helper.make_node("Transpose", [name], [f"{name}t"]) for name in "wv"]
    nodes.append(helper.make_node("Add", ["wt", "vt"], ["y"]))
    outputs = [helper.make_tensor_value_info("y", 1, [32, 32])]
    return helper.make_model(helper.make_graph(nodes, str(scale), [], outputs, weights))


def write(path, model, *locations):
    for tensor, location in zip(model.graph.initializer, itertools.cycle(locations)):
        Path(path).parent.joinpath(location).parent.mkdir(exist_ok=True)
        onnx.external_data_helper.set_external_data(tensor, location)
    onnx.save(model, path)


def content(path="m.onnx"):
    """The model with its data, as onnx loads it."""
    return onnx.load(path).SerializeToString() if os.path.exists(path) else None


def tree():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def names():
    return sorted(map(str, Path().rglob("*")))


def start(work):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(60)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def signalled_at(step, number, work):
    def run():
        steps = itertools.count()

        def send():
            if next(steps) == step:
                os.kill(os.getpid(), number)

        with contextlib.suppress(KeyboardInterrupt), at_each_step(send):
            work()
            return
        os._exit(130)

    return start(run)


def reset(set_up):
    for name in os.listdir():
        (shutil.rmtree if os.path.isdir(name) else os.unlink)(name)
    set_up()


def edit(source="m.onnx", edits=FOLD, external=None):
    return lambda: batch.edit_file(source, "m.onnx", edits, external)


def export(model, largest):
    """As the TorchScript exporter does it."""
    stubs = skeleton.Stubs()
    for tensor in model.graph.initializer:
        raw = tensor.raw_data
        tensor.raw_data = stubs.add(skeleton.stream.Payload("w", len(raw), lambda raw=raw: [raw]))

    def work():
        before, skeleton.LARGEST_MODEL = skeleton.LARGEST_MODEL, largest
        stubs.write(model.SerializeToString(), "m.onnx")
        skeleton.LARGEST_MODEL = before

    return work


def while_open(work):
    def run():
        with open("m.onnx", "rb") as file:
            work()
            assert file.read() == Path("m.onnx").read_bytes()

    return run


def old(*locations):
    return lambda: write("m.onnx", model_of(), *locations)


def other_source():
    os.mkdir("in")
    write("in/m.onnx", model_of(2), "parts/w.bin")
    write("m.onnx", model_of(), "parts/w.bin")


def without_data():
    write("m.onnx", model_of(), "m.onnx.data")
    os.unlink("m.onnx.data")


def renamed_weights():
    """The new model's bytes are the old one's, and only the data differs."""
    model = model_of(2)
    model.graph.name = "1"
    return export(model, 1000)


SCENES = {
    "edit": (old("m.onnx_data"), edit()),
    "shards": (old("m.onnx_data", "m.onnx_data_1"), edit()),
    "copy": (other_source, edit("in/m.onnx", [])),
    "embedded": (old(), edit()),
    "moving out": (old(), edit(external=True)),
    "open": (old("m.onnx.data"), while_open(edit())),
    "first export": (lambda: None, export(model_of(2), 1000)),
    "export": (export(model_of(), 1000), export(model_of(2), 1000)),
    "same graph": (export(model_of(), 1000), renamed_weights()),
    "empty": (Path("m.onnx").touch, while_open(export(model_of(2), 100_000))),
}


def sweep(scene, number=signal.SIGKILL):
    """After a signal at each step the model is whole, and the next save leaves the usual files."""
    set_up, work = SCENES[scene]
    reset(set_up)
    before = content()
    work()
    whole, finished, seen = [before, content()], (names(), tree()), []
    for step in itertools.count():
        reset(set_up)
        code = wait(signalled_at(step, number, work))
        assert code in (0, 130, -number), step
        seen.append(whole.index(content()))
        if code == 0:
            break
        if number == signal.SIGKILL:  # a save to another path must spare what this model needs
            skeleton.write_embedded("other", [b"model"])
            os.unlink("other")
            assert content() == whole[seen[-1]], step
        work()
        assert (names(), content()) == (finished[0], whole[1]), step
        assert not any(b".lowerkit-" in data for data in tree().values()), step
    assert tree() == finished[1]
    assert seen == sorted(seen)
    return seen.count(0), seen.count(1)


def ctrl_c():
    return sweep("edit", signal.SIGINT)


def old_model_without_its_data():
    work = export(model_of(2), 1000)
    work()
    new = content()
    for step in itertools.count():
        reset(without_data)
        code = wait(signalled_at(step, signal.SIGKILL, work))
        with contextlib.suppress(onnx.checker.ValidationError):
            assert content() == new
        if code == 0:
            break
    return step


def remove_locks():
    def flock(*_):
        raise OSError(errno.ENOLCK, "no locks")

    fcntl.flock = flock


def turns():
    """A second writer waits for one that is stopped in mid-write, and writes last."""
    first, second = (export(model_of(scale), 1000) for scale in (2, 3))
    second()
    expected = tree()
    for rename in range(4):
        reset(export(model_of(), 1000))

        def stopping(rename=rename):
            renames = itertools.count()
            sys.addaudithook(
                lambda event, _: (
                    event == "os.rename"
                    and next(renames) == rename
                    and os.kill(os.getpid(), signal.SIGSTOP)
                )
            )
            first()

        leader = start(stopping)
        assert os.WIFSTOPPED(os.waitpid(leader, os.WUNTRACED)[1])
        try:
            held, follower = content(), start(second)
            skeleton.write_embedded("other", [b"model"])  # another path does not wait
            os.unlink("other")
            time.sleep(0.15)
            assert (os.waitpid(follower, os.WNOHANG), content()) == ((0, 0), held)
        finally:
            os.kill(leader, signal.SIGCONT)
        assert (wait(leader), wait(follower), tree()) == (0, 0, expected)
    return rename + 1


def turns_without_locks():
    remove_locks()
    return turns()


def kills_without_locks():
    sys.modules["fcntl"] = None
    del os.listxattr, os.copy_file_range
    return sweep("export")


def edits_at_once():
    """Each edit in place starts from the result of the one before."""
    write("m.onnx", model_of(), "m.onnx.data")
    np.save("v.npy", np.ones(300))
    edits = [edit(edits=[("add_initializer", [f"n{n}", "v.npy"])]) for n in range(6)]
    assert list(map(wait, list(map(start, edits)))) == [0] * 6
    assert names() == ["m.onnx", "m.onnx.data", "v.npy"]
    return len(onnx.load("m.onnx").graph.initializer)


def orphan_keeps_no_lock():
    """A child that outlives a killed writer, as a data loader's worker may."""
    reader, writer = os.pipe()

    def fetch():
        if not os.fork():
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    wait(start(lambda: skeleton.write_embedded("m", [skeleton.stream.Payload("w", 1, fetch)])))
    skeleton.write_embedded("m", [b"model"])
    os.close(writer)
    return names()


def as_user(work):
    """Root may do anything, so it hands the folder to another user first."""

    def run():
        if os.getuid() == 0:
            for name in (".", *names()):
                os.chown(name, NOBODY, NOBODY)
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        work()

    return run


def closed_parent():
    os.mkdir("work")
    os.chdir("work")
    write("real.onnx", model_of(), "m.onnx.data")
    os.symlink("real.onnx", "m.onnx")
    os.chmod("..", 0)
    try:
        assert wait(start(as_user(lambda: (edit()(), export(model_of(2), 1000)())))) == 0
    finally:
        os.chmod("..", 0o700)
    return onnx.load("m.onnx").graph.name, names()


def closed_folder(number=signal.SIGKILL, stride=1):
    """The files can only be overwritten. A kill may break the model, but never falsifies it."""
    tempfile.tempdir = "gone"

    def set_up():
        os.chmod(".", 0o755)
        reset(old("m.onnx.data"))
        os.chmod(".", 0o555)

    set_up()
    whole, broken = [content()], 0
    assert wait(start(as_user(edit()))) == 0
    whole.append(content())
    for step in itertools.count(step=stride):
        set_up()
        code = wait(signalled_at(step, number, as_user(edit())))
        try:
            found = content()
        except Exception:
            broken += 1
        else:
            assert found in whole, step
        if code == 0:
            break
    os.chmod(".", 0o755)
    return whole[0] != whole[1], broken > 0, names()


def closed_folder_and_sigterm():
    return closed_folder(signal.SIGTERM, stride=4)


def closed_folder_and_full_disk():
    """Only the file itself cannot grow: the finished copy lies elsewhere."""
    write("m.onnx", model_of())
    np.save("v.npy", np.ones(3000))
    before, fill = tree(), files._fill

    def fill_limited(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["m.onnx"]) + 100,) * 2)
        fill(*arguments)

    def work():
        os.chmod(".", 0o555)
        files._fill = fill_limited
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            _cli.main(["edit", "m.onnx", "m.onnx", "--add-initializer", "n", "v.npy"])
        assert "'m.onnx': File too large" in errors.getvalue(), errors.getvalue()

    code = wait(start(as_user(work)))
    os.chmod(".", 0o755)
    return code, tree() == before


def foreign_file():
    """Anyone may write these. The folder lets a stranger replace one, and not the other."""
    found = []
    for folder_mode in (0o777, 0o1777):
        reset(old("m.onnx.data"))
        os.chmod(".", folder_mode)
        for name in names():
            os.chmod(name, 0o676)

        def work():
            if os.getuid() == 0:
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
            edit()()

        assert wait(start(work)) == 0
        assert (len(onnx.load("m.onnx").graph.node), names()) == (1, ["m.onnx", "m.onnx.data"])
        facts = os.stat("m.onnx")
        found.append((facts.st_uid == os.getuid(), oct(stat.S_IMODE(facts.st_mode))))
    return found


def main(folder, checks):
    assert "torch" not in sys.modules
    gc.freeze()  # or each child would copy the pages that a collection touches
    for check in checks:
        os.chdir(tempfile.mkdtemp(dir=folder))

        def run(check=check):
            result = sweep(check) if check in SCENES else globals()[check]()
            print(json.dumps([check, result]), flush=True)

        wait(start(run))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
