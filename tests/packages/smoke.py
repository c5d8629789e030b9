"""Checks an installed wheel with no host beside it. cibuildwheel runs this on each platform."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import lowerkit
from lowerkit._weights import files

weight = np.random.default_rng(0).standard_normal((1200, 900), dtype=np.float32)
narrow = lowerkit.to_numpy(weight, (1, 0), dtype=ml_dtypes.bfloat16)
assert narrow.tobytes() == weight.T.astype(ml_dtypes.bfloat16).tobytes()

lowerkit.set_num_threads(2)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "weight")
    files.write_files({str(path): [b"\r\n", weight.T]})
    assert path.read_bytes() == b"\r\n" + weight.T.tobytes()
