import re
import signal
import sys
import zipfile

import pytest

import lowerkit
from lowerkit import _hooks
from support import python
from support.hosts import TARGETS

IDLE = (
    "lowerkit: accelerated nothing (this process imported none of torch, onnx and onnxruntime); "
    "fell back on nothing\n"
)

SCRIPTS = {
    "surroundings": """
import pickle, sys
import neighbour
class Point: pass
print(sys.argv, __name__, sys.path[0], __file__, __package__, neighbour.__name__)
print(sorted(globals()), type(pickle.loads(pickle.dumps(Point()))))
""",
    "exit code": "import sys; sys.exit(7)",
    "exit message": "raise SystemExit('no model')",
    "exception": "def fail(): raise KeyError('weight')\nfail()",
    "base exception": "raise GeneratorExit",
    "syntax error": "def (",
    "late output": "import atexit, sys; atexit.register(print, 'bye', file=sys.stderr)",
    "encoding": "# coding: latin-1\nprint(ascii('é'))",
    "fork": "import os, sys\nif os.fork() == 0: sys.exit()\nos.wait()",
}


def run(*arguments, **options):
    return python("-m", "lowerkit", *arguments, **options)


def assert_runs_as_python_does(folder, *arguments):
    stock, ours = python(*arguments, cwd=folder), run("run", *arguments, cwd=folder)
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)
    assert ours.stderr == stock.stderr + IDLE
    return ours


@pytest.fixture
def project(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "neighbour.py").touch()
    return tmp_path


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_runs_as_under_python(project, name):
    (project / "tools" / "job.py").write_text(SCRIPTS[name], encoding="latin-1")
    assert_runs_as_python_does(project, "tools/job.py", "--only", "-m", "--", "a b", "--help")


def test_a_module_a_folder_and_a_zip_run_as_under_python(project):
    (project / "tools" / "__main__.py").write_text(SCRIPTS["surroundings"])
    (project / "tools" / "job.py").write_text(SCRIPTS["surroundings"])
    with zipfile.ZipFile(project / "tools.zip", "w") as archive:
        for path in (project / "tools").iterdir():
            archive.write(path, path.name)
    for folder, *arguments in [("tools", "-m", "job"), ("", "tools"), ("", "tools.zip")]:
        result = assert_runs_as_python_does(project / folder, *arguments, "-x", "--help")
        assert "'-x', '--help'] __main__" in result.stdout


@pytest.mark.parametrize("start", [["job.py"], ["-m", "job"], ["-mjob"], ["--", "job.py"]])
def test_a_script_gets_its_arguments_as_they_are(project, start):
    (project / "job.py").write_text("import sys; print(sys.argv[1:])")
    for arguments in ["--", "-b", "--"], ["--verify", "a", "--", "--=", "-m", ""]:
        assert assert_runs_as_python_does(project, *start, *arguments).stdout == f"{arguments}\n"


@pytest.mark.parametrize("start", [["job.py"], ["-m", "job"]])
@pytest.mark.parametrize("hook", ["pass", "sys.excepthook = lambda *e: traceback.print_tb(e[2])"])
def test_ctrl_c_ends_the_process_as_under_python(project, start, hook):
    (project / "job.py").write_text(f"import sys, traceback; {hook}\nraise KeyboardInterrupt")
    status = assert_runs_as_python_does(project, *start).returncode
    # Python 3.13 itself forgets the signal while that hook runs.
    assert status == -signal.SIGINT or (hook != "pass" and sys.version_info >= (3, 13))


def test_the_last_line_says_what_was_accelerated_and_what_fell_back(project):
    (project / "job.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(64, 64), (torch.ones(1, 64),)\n"
        "torch.onnx.export(*model, 'a.onnx', dynamo=False)\n"
        "torch.onnx.export(*model, 'b.onnx', dynamo=False)\n"
        "try: torch.onnx.export(*model, 3.5, dynamo=False)\n"
        "except Exception: pass\n"
    )
    result = run("run", "--only", "onnx", "job.py", cwd=project)
    assert result.returncode == 0, result.stderr
    assert re.sub(", untested with [^)]+", "", result.stderr.splitlines()[-1]) == (
        "lowerkit: accelerated onnx (2 calls); fell back on onnx "
        "(1 call: the destination is neither a path nor a writable object)"
    )
    assert (project / "a.onnx").stat().st_size > 64 * 64 * 4


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["run"], 2, "give a script"),
        (["run", "absent.py"], 2, "can't open file"),
        (["run", "-m", "absent"], 1, "No module named absent"),
        (["run", "--only", "onx", "job.py"], 2, "invalid choice: 'onx'"),
        ([], 2, "COMMAND"),
    ],
)
def test_a_bad_command_is_explained(project, arguments, code, message):
    result = run(*arguments, cwd=project)
    assert result.returncode == code
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_version():
    assert run("--version").stdout == f"lowerkit {lowerkit.__version__}\n"


def test_status_names_the_package_that_is_missing():
    code = "import sys, lowerkit._cli; sys.modules.update(torch=None, onnxruntime=None)"
    lines = python("-c", f"{code}; lowerkit._cli.main(['status'])").stdout.splitlines()
    (helper,) = (line for line in lines if line.startswith("onnx_helper"))
    assert "cannot import onnxruntime" in helper


def test_status_shows_every_target_and_hook_active_with_the_real_hosts():
    rows = [line.split(maxsplit=2) for line in run("status", "--hooks").stdout.splitlines()[1:]]
    shown = {name: (state, text) for name, state, text in rows}
    for target, status in lowerkit.status().items():
        assert shown[target][1].startswith(_hooks.TARGETS[target].covers)
        assert (shown[target][0] == "active") == (target in TARGETS)
        for name, hook in status.hooks.items():
            assert hook.description
            assert shown[name][1].startswith(hook.description)
    assert {shown[hook.name][0] for hooks in TARGETS.values() for hook in hooks} == {"active"}
    assert "onnx_save" not in run("status").stdout


def test_an_idle_run_says_why(project):
    (project / "job.py").write_text("import torch")
    variables = {"LOWERKIT_SKIP": "map_loop"}
    line = run("run", "--only", "map", "job.py", cwd=project, env=variables).stderr.splitlines()[-1]
    assert re.match(r"lowerkit: accelerated nothing \(this process finished no export", line)
    assert re.search(r"and onnx, .*opset13, .* were off, and LOWERKIT_SKIP is set\)", line)
