"""Quantized layers, against eager PyTorch and stock's bytes."""

import numpy as np
import pytest
import torch

from opset13 import layers, oracle
from support import served_by


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [0, 1, 2, 5])
@pytest.mark.parametrize("kind", layers.KINDS, ids=lambda kind: kind.__name__)
def test_a_layer_computes_what_eager_does(kind, seed):
    with layers.engine():
        model, shape = layers.draw_model(kind, seed)
        x = torch.randn(3, *shape)
        expected, stock = model(x).numpy(), layers.export(model, shape)
        with served_by("opset13_rules"):
            ours = layers.export(model, shape)
    (result,) = oracle.run(oracle.load(ours), {"x": x})
    assert result.shape == expected.shape
    # The two may round a sum to neighbouring levels.
    np.testing.assert_allclose(result, expected, atol=1.01 * layers.STEP)
    is_mended = "Transpose" in kind.__name__ and model[1].bias() is None
    assert (ours != stock) == is_mended
