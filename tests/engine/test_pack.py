import numpy as np
import pytest
import torch

from lowerkit import pack


def bit_by_bit(values, bits):
    whole = sum((value % (1 << bits)) << bits * index for index, value in enumerate(values))
    return whole.to_bytes((len(values) * bits + 7) // 8, "little")


@pytest.mark.parametrize("bits", [2, 4, 6, 8, 16, 48, 64])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8"])
def test_fields_in_permuted_order(bits, dtype):
    rng = np.random.default_rng(bits)
    width = min(bits, 8 * int(dtype[1]))
    low = -(1 << width - 1) if dtype[0] == "i" else 0
    for shape in [(0, 3), (1, 1), (3, 5), (2, 9), (17, 33)]:
        array = rng.integers(low, low + (1 << width), shape, dtype)
        array.flat[:2] = low, low + (1 << width) - 1
        assert pack(array, bits) == bit_by_bit(array.ravel().tolist(), bits)
        assert pack(array, bits, (1, 0)) == bit_by_bit(array.T.ravel().tolist(), bits)


def test_int8_to_uint8_with_the_zero_point_moved():
    weight = torch.randint(-128, 128, (300, 256, 3, 3), dtype=torch.int8)
    expected = (weight.int() + 128).byte().permute(0, 2, 3, 1).numpy().tobytes()
    assert pack(weight, 8, (0, 2, 3, 1), bias=128) == expected


@pytest.mark.parametrize(
    ("dtype", "bits", "limits", "value", "allowed"),
    [
        ("i1", 4, {}, 8, "-8 to 7"),
        ("i1", 4, {"low": -7}, -8, "-7 to 7"),
        ("u1", 6, {}, 64, "0 to 63"),
        ("i2", 8, {"bias": 128}, 128, "-128 to 127"),
        ("i8", 48, {}, -(1 << 47) - 1, f"{-(1 << 47)} to {(1 << 47) - 1}"),
        ("u8", 48, {}, (1 << 64) - 1, f"0 to {(1 << 48) - 1}"),
    ],
)
def test_a_value_out_of_range_gives_its_index(dtype, bits, limits, value, allowed):
    array = np.zeros((700, 500), dtype)
    array[3, 400] = value
    message = f"the value {value} at index {400 * 700 + 3} is outside the range {allowed}"
    with pytest.raises(ValueError, match=message):
        pack(array, bits, (1, 0), **limits)


def test_what_cannot_be_packed():
    ints = np.zeros(3, "i4")
    for array in (np.zeros(3), ints.astype(">i4")):
        with pytest.raises(TypeError, match="only integers in native byte order"):
            pack(array, 4)
    for bits in (0, 12, 65):
        with pytest.raises(ValueError, match="a field has 1 to"):
            pack(ints, bits)
    with pytest.raises(ValueError, match="-8 to 8, moved by 0, does not fit 4 bits"):
        pack(ints, 4, high=8)
