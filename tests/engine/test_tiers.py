from pathlib import Path

import pytest

from lowerkit import _C
from support import python


@pytest.mark.parametrize("tier", sorted({"portable", _C.CPU_TIER}))
def test_permutes_and_casts_equal_numpy_and_ml_dtypes(tier):
    result = python(Path(__file__).with_name("sweep.py"), env={"LOWERKIT_CPU": tier})
    assert result.stdout.strip() == tier, result.stderr


def test_the_best_tier_is_the_default():
    info = Path("/proc/cpuinfo").read_text().split()
    best = "avx2" if "avx2" in info else "neon" if "asimd" in info else "portable"
    result = python("-c", "import lowerkit._C as c; print(c.CPU_TIER)", env={"LOWERKIT_CPU": ""})
    assert result.stdout.strip() == best


def test_an_unknown_tier_is_named():
    result = python("-c", "import lowerkit._C", env={"LOWERKIT_CPU": "avx9"})
    assert "ImportError: LOWERKIT_CPU: 'avx9' is not an instruction set" in result.stderr
