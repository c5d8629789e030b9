"""`lowerkit run COMMAND`, `lowerkit run python ...`, `-c` and `-`."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import lowerkit

SHOW = "import sys; print(sys.argv, repr(sys.path[0]), sorted(globals()), sys.flags, sys.prefix)"
STATE = "import lowerkit; print(lowerkit.status()['onnx_io'].state)"
BIN = os.path.dirname(sys.executable)


@pytest.fixture
def shell(tmp_path):
    """Runs a command in a folder, with `bin` and then this environment first on the path."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "job.py").write_text(SHOW)

    def run(*words, stdin="", path=(tmp_path / "bin", BIN, os.defpath)):
        variables = os.environ | {"PATH": os.pathsep.join(map(str, path))}
        options = {"capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(words, cwd=tmp_path, env=variables, input=stdin, **options)

    return run


RUN = sys.executable, "-m", "lowerkit", "run"


def install(path, text):
    path.write_text(text)
    path.chmod(0o755)


def assert_runs_as_without(shell, *words, **options):
    stock, ours = shell(*words, **options), shell(*RUN, *words, **options)
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout), ours.stderr
    *errors, last = ours.stderr.splitlines()
    assert errors[-1:] == stock.stderr.splitlines()[-1:]
    assert last.startswith("lowerkit: accelerated")
    return ours


FIRST_LINES = [
    f"#!{sys.executable}",
    f"#!{sys.executable} -s",
    "#!/usr/bin/env python3",
    "#!/usr/bin/env -S python3 -O",
    f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''",
]


@pytest.mark.parametrize("first", FIRST_LINES, ids=range(len(FIRST_LINES)))
def test_a_console_script(shell, tmp_path, first):
    install(tmp_path / "bin" / "export-cli", f"{first}\n{SHOW}\nsys.exit(7)")
    (tmp_path / "export-cli").mkdir()
    result = assert_runs_as_without(shell, "export-cli", "export", "-m", "--", "--verify")
    assert result.returncode == 7


def test_a_file_wins_over_a_command_whatever_its_first_line(shell, tmp_path):
    install(tmp_path / "bin" / "export", f"#!{sys.executable}\nprint('command')")
    (tmp_path / "export").write_text("#!/usr/bin/env -S uv run\nprint('file')")
    assert shell(*RUN, "export").stdout == "file\n"


@pytest.mark.parametrize(
    "words",
    [
        ["job.py", "-c", "--only"],
        ["--", "job.py"],
        ["-m", "job", "a"],
        ["-c", SHOW, "-x"],
        [f"-c{SHOW}"],
        ["-c", "1 / 0"],
        ["-c", ""],
        ["-", "a"],
        ["-OuW", "error", "-Xutf8", "-P", "job.py"],
        ["-Bc", SHOW],
    ],
    ids=lambda words: words[0][:5],
)
def test_python_itself(shell, tmp_path, words):
    (tmp_path / "python").mkdir()
    assert_runs_as_without(shell, "python", *words, stdin=SHOW)


@pytest.mark.parametrize("words", [["-c", STATE], ["-"], ["python"], [sys.executable, "-u", "-"]])
def test_code_runs_with_the_options_that_were_given(shell, words):
    assert shell(*RUN, *words, stdin=STATE).stdout == "waiting\n"
    assert shell(*RUN, "--only", "map", *words, stdin=STATE).stdout == "off\n"


def test_this_environment_need_not_be_activated(shell):
    assert shell(*RUN, "python", "-c", STATE, path=["/absent"]).stdout == "waiting\n"


def test_a_command_of_another_environment_runs_there_or_not_at_all(shell, tmp_path):
    venv.create(other := tmp_path / "other env", symlinks=True)
    beside = (
        """#!/bin/sh\n'''exec' "$(dirname -- "$(realpath -- "$0")")"/'python' "$0" "$@"\n' '''"""
    )
    install(other / "bin" / "export-cli", f"{beside}\n{SHOW}")
    strict = beside.replace("'python'", "'python' -E")
    install(other / "bin" / "strict-cli", f"{strict}\n{SHOW}")
    path = [other / "bin", os.defpath]
    # -E, since a PYTHONPATH may lead any interpreter to lowerkit.
    for words in ["strict-cli"], ["python", "-E", "job.py"]:
        refused = shell(*RUN, *words, path=path)
        assert (refused.returncode, refused.stdout) == (2, "")
        assert "other env/bin/python' -E, which cannot import lowerkit" in refused.stderr
    packages = Path(sysconfig.get_path("purelib", vars={"base": other}))
    homes = Path(lowerkit.__file__).parents[1], sysconfig.get_path("purelib")
    (packages / "lowerkit.pth").write_text("\n".join(map(str, homes)))
    for words in ["export-cli"], ["python", "job.py"]:
        assert assert_runs_as_without(shell, *words, path=path).stdout.endswith(f"{other}\n")


def test_a_wrapper_around_python_is_followed(shell, tmp_path):
    install(tmp_path / "bin" / "python", f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    assert_runs_as_without(shell, "python", "job.py")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ls"], "is a binary file, and not a Python script"),
        (["/bin/ls"], "is a binary file, and not a Python script"),
        (["export.sh"], "is a script for /bin/sh, and not for Python"),
        (["bin/export.sh"], "is a script for /bin/sh, and not for Python"),
        (["stale"], "needs /absent/bin/python, which is missing"),
        (["absent-cli"], "'absent-cli' is neither a file nor a command on the path"),
        (["python", "absent.py"], "can't open file"),
        (["python", "-u"], "give a script"),
        (["python", "-Z", "job.py"], "Unknown option: -Z"),
        (["-c"], "-c needs a value"),
    ],
)
def test_what_cannot_run_is_explained(shell, tmp_path, words, message):
    install(tmp_path / "bin" / "export.sh", "#!/bin/sh\npython job.py\n")
    install(tmp_path / "bin" / "stale", "#!/absent/bin/python\n")
    result = shell(*RUN, *words)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
