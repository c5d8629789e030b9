"""What importing lowerkit needs, and what it says of a missing host."""

import re
import tomllib
from pathlib import Path

import pytest

from support import output_of, python
from support.hosts import needs

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
HAS_ARM = needs("executorch", "it is looked for first")
WITHOUT = "import sys; sys.modules[{!r}] = None; "


@pytest.mark.parametrize(
    ("module", "host", "extra"),
    [
        ("onnx.symbolic_opset13", "torch", "onnx"),
        ("onnx.dynamo_onnx_helper", "onnx", "onnx-edit"),
        ("arm.process_node", "torch", "arm"),
        ("arm.process_node", "executorch", "arm"),
        pytest.param("arm.process_node", "tosa_serializer", "arm", marks=HAS_ARM),
        ("nnapi.serializer", "torch", "nnapi"),
        ("higher_order_ops.map", "torch", "map"),
    ],
)
def test_a_missing_host_names_its_extra(module, host, extra):
    error = python("-c", WITHOUT.format(host) + f"import lowerkit.{module}").stderr.splitlines()[-1]
    advice = f"install it with `pip install 'lowerkit[{extra}]'`"
    assert error == f"ModuleNotFoundError: {host} is missing; {advice}"
    assert extra in PROJECT["optional-dependencies"]


def test_the_edit_command_names_its_extra():
    code = WITHOUT.format("onnx") + "from lowerkit._cli import main; sys.exit(main())"
    result = python("-c", code, "edit", "in.onnx", "out.onnx")
    assert result.returncode == 1
    assert re.fullmatch(
        r"lowerkit edit: onnx is missing; .*lowerkit\[onnx-edit\].*\n", result.stderr
    )


def test_patching_needs_no_host():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "executorch"]))
        import lowerkit
        lowerkit.patch()
        print(lowerkit.to_numpy(__import__("numpy").eye(2, 3), (1, 0)).shape)
    """
    assert output_of(code) == "(3, 2)"
