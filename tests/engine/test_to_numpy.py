import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import lowerkit
from lowerkit import _C, UnreadableTensorError, to_numpy
from lowerkit._weights import torch_memory
from support import jit

NUMPY_NAMES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64
    complex64 complex128"""
ML_NAMES = """bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    int2 int4 uint2 uint4"""


def assert_equal(actual, expected):
    assert actual.flags.c_contiguous
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", NUMPY_NAMES.split() + ML_NAMES.split())
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("way", [{}, {"dtype": "own"}], ids=["short", "long"])
def test_every_dtype_bit_for_bit(name, order, way):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    raw = torch.randint(
        2 if name == "bool" else 256, (5, 18, 33 * dtype.itemsize), dtype=torch.uint8
    )
    result = to_numpy(raw.view(getattr(torch, name)), order, **dict.fromkeys(way, dtype))
    expected = raw.numpy().view(dtype).transpose(order)
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    assert result.tobytes() == expected.tobytes()


def test_random_torch_views():
    rng = np.random.default_rng(2)
    storage = torch.arange(50_000, dtype=torch.int32)
    for _ in range(500):
        rank = int(rng.integers(11))
        shape = rng.integers(0 if rng.random() < 0.1 else 1, 4 if rank > 4 else 12, rank).tolist()
        tensor = storage.as_strided(shape, rng.integers(300, size=rank).tolist(), rng.integers(99))
        order = (rng.permutation(rank) - rank * rng.integers(2, size=rank)).tolist()
        assert_equal(to_numpy(tensor, order), tensor.permute(order).numpy())


def test_small_tensors_take_the_short_way():
    assert_equal(torch_memory.try_permute(torch.eye(3)[1:], (1, 0)), np.eye(3, dtype="f4")[1:].T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (16, 64, 32, 32)])
def test_no_copy_where_none_is_needed(dtype, shape):
    tensor = torch.ones(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
    for _ in range(2):
        assert to_numpy(tensor, (0, 2, 3, 1)).ctypes.data == tensor.data_ptr()
    assert to_numpy(tensor).ctypes.data != tensor.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_view_stays_valid(dtype):
    to_numpy(torch.ones(1))
    tensor = torch.full((1000,), 7, dtype=dtype)
    view = to_numpy(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    del tensor
    gc.collect()
    others = [torch.zeros(1000, dtype=dtype) for _ in range(20)]
    assert (view == 7).all(), len(others)


BASE = torch.arange(1.0, 7.0).reshape(2, 3)
COMPLEX = torch.complex(BASE, -2 * BASE)


class Tagged(torch.Tensor):
    pass


FORMS = {
    "parameter": (lambda: torch.nn.Parameter(BASE), BASE),
    "result with a gradient": (lambda: torch.nn.Parameter(BASE) * 1, BASE),
    "subclass": (lambda: BASE.as_subclass(Tagged), BASE),
    "expanded": (lambda: BASE[0].expand(2, 3), BASE[[0, 0]]),
    "empty": (lambda: BASE[:0], torch.empty(0, 3)),
    "conjugate": (COMPLEX.conj, torch.complex(BASE, 2 * BASE)),
    "negative": (lambda: COMPLEX.conj().imag, 2 * BASE),
    "zero tensor": (lambda: torch._efficientzerotensor((2, 3)), torch.zeros(2, 3)),
    "inference": (torch.inference_mode()(BASE.clone), BASE),
    "coo": (BASE.to_sparse, BASE),
    "csr": (BASE.to_sparse_csr, BASE),
    "bsc": (lambda: BASE.to_sparse_bsc((2, 1)), BASE),
    "mkldnn": (BASE.to_mkldnn, BASE),
    "qint8": (lambda: torch.quantize_per_tensor(BASE, 0.5, -3, torch.qint8), (2 * BASE - 3).char()),
    "qint32": (lambda: torch.quantize_per_tensor(BASE, 0.5, 0, torch.qint32), (2 * BASE).int()),
    "per channel": (
        lambda: torch.quantize_per_channel(
            BASE, torch.ones(2), torch.tensor([0, 9]), 0, torch.quint8
        ),
        (BASE + torch.tensor([[0], [9]])).byte(),
    ),
    "ndarray": (BASE.numpy, BASE),
    "ndarray subclass": (lambda: BASE.numpy().view(np.recarray), BASE),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_tensor_forms(form):
    make, expected = FORMS[form]
    assert_equal(to_numpy(make()), expected.numpy())
    assert_equal(to_numpy(make(), (1, 0)), expected.numpy().T)


def test_negative_bfloat16_view():
    assert to_numpy(BASE.bfloat16()._neg_view()).tolist() == (-BASE).tolist()


def test_scalars():
    for scalar in (torch.tensor(2.5), np.float32(2.5), np.array(2.5, "f4")):
        assert_equal(to_numpy(scalar, ()), np.array(2.5, "f4"))
        assert_equal(to_numpy(scalar, dtype="f2"), np.array(2.5, "f2"))


def test_another_device(other_device):
    assert_equal(to_numpy(BASE.to(other_device), (1, 0)), BASE.numpy().T)


class Remote(torch.Tensor):
    """Takes the path of a GPU's tensor, whose storage is real, on a machine that has none."""

    is_cpu = False


@pytest.mark.parametrize("size", [0, 8])
def test_a_freed_tensor_on_another_device(size):
    assert_equal(to_numpy(BASE.clone().as_subclass(Remote)), BASE.numpy())
    tensor = BASE.clone().as_subclass(Remote)
    tensor.untyped_storage().resize_(size)
    with pytest.raises(lowerkit.UnreadableTensorError, match=f"freed or shrunk: it holds {size} "):
        to_numpy(tensor)


def test_real_tensors_under_a_fake_mode():
    tensors = BASE.clone(), BASE.bfloat16()
    with FakeTensorMode():
        results = [to_numpy(tensor) for tensor in tensors]
    assert [result.tolist() for result in results] == [BASE.tolist()] * 2


def test_highest_rank():
    tensor = torch.arange(6.0).reshape(2, *[1] * 30, 3)
    assert_equal(to_numpy(tensor, range(31, -1, -1)), tensor.numpy().T)
    with pytest.raises(ValueError, match="rank 65"):
        to_numpy(torch.ones([1] * 65))


@pytest.mark.sweep
def test_source_and_result_above_4_gib():
    size = (1 << 32) + (1 << 20)
    source = np.zeros((2, size // 2), np.uint8)
    source[:, -3:] = [[1, 2, 3], [4, 5, 6]]
    assert to_numpy(source[:, -3:], (1, 0)).tolist() == [[1, 4], [2, 5], [3, 6]]
    result = to_numpy(source, (1, 0))
    assert result[-4:].tolist() == [[0, 0], [1, 4], [2, 5], [3, 6]]
    assert np.count_nonzero(result.reshape(-1).view(np.uint64)) == 1


@pytest.mark.parametrize(
    "order", [(0, 0), (0,), (0, 1, 2), (0, 2), (-3, 0), (1, -1), (1 << 32, 1), ()]
)
def test_dim_order_must_be_a_permutation(order):
    for tensor in (BASE, BASE.numpy()):
        with pytest.raises(ValueError, match="not a permutation of the tensor's 2 dimensions"):
            to_numpy(tensor, order)


@pytest.mark.parametrize("order", [1, "10", (1.0, 0.0), {0, 1}, (None, 1)])
def test_dim_order_must_hold_integers(order):
    with pytest.raises(TypeError, match="dim_order must be a sequence of integers"):
        to_numpy(BASE, order)


def with_storage_of(size):
    tensor = torch.ones(100, 100)
    tensor.untyped_storage().resize_(size)
    return tensor


UNREADABLE = {
    "meta tensor": lambda: BASE.to("meta"),
    "FakeTensor": lambda: FakeTensorMode().from_tensor(BASE),
    "TwoTensor, a tensor subclass": lambda: TwoTensor(BASE, BASE),
    "uninitialized parameter": torch.nn.UninitializedParameter,
    "nested tensor": lambda: torch.nested.nested_tensor([BASE[0], BASE[1, :2]]),
    "holds 0 of 40000 bytes": lambda: with_storage_of(0),
    "holds 39999 of 40000 bytes": lambda: with_storage_of(39999),
    "sparse indices": lambda: torch.sparse_coo_tensor([[1 << 40]], [1.0], (3,)),
    "indices are out of range": lambda: torch.sparse_csr_tensor([0, 1], [3], [1.0], (1, 3)),
    "a type for torch.bits8": lambda: BASE.view(torch.bits8),
    "torch.float4_e2m1fn_x2; a view as torch.uint8": lambda: BASE.view(torch.float4_e2m1fn_x2),
    "torch.quint4x2": lambda: torch.quantize_per_tensor(BASE, 1.0, 0, torch.quint4x2),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cause", UNREADABLE)
def test_tensors_without_readable_values(cause):
    to_numpy(BASE)
    with pytest.raises(UnreadableTensorError, match=cause):
        to_numpy(UNREADABLE[cause]())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_tensors_inside_a_transform(transform):
    with pytest.raises(UnreadableTensorError, match=r"torch\.func transform"):
        transform(to_numpy)(BASE)


def test_other_objects():
    with pytest.raises(TypeError, match="or an ndarray, not list"):
        to_numpy([1.0])
    with pytest.raises(TypeError, match="holds references"):
        to_numpy(np.array([None, 1]))


def test_sizes_that_cannot_be_held():
    with pytest.raises(OverflowError, match="overflows"):
        to_numpy(torch.ones(1).expand(1 << 31, 1 << 31))
    with pytest.raises(OverflowError, match="overflows"):
        to_numpy(np.broadcast_to(np.ones(1, ml_dtypes.float8_e5m2), 1 << 62), dtype="f4")
    with pytest.raises(MemoryError):
        to_numpy(torch.ones(1).expand(1 << 30, 1 << 30))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, "float16", np.float64, np.int8])
def test_out_takes_the_result(dtype):
    numpy_type = {None: np.float32, torch.bfloat16: ml_dtypes.bfloat16}.get(dtype, dtype)
    for order in ((0, 1), (1, 0)):
        expected = BASE.numpy().transpose(order).astype(numpy_type)
        out = np.zeros(expected.shape, numpy_type)
        assert to_numpy(BASE, order, dtype=dtype, out=out) is out
        assert_equal(out, expected)
        assert_equal(to_numpy(BASE, order, dtype=dtype), expected)


def test_a_bad_out_is_left_untouched():
    memory = np.arange(32, dtype="f4")
    source = torch.from_numpy(memory[:6]).reshape(2, 3)
    read_only = memory[8:14].reshape(3, 2)
    read_only.flags.writeable = False
    for out, error, cause in [
        (
            memory[8:14].reshape(2, 3),
            ValueError,
            r"shape \(2, 3\), but the result has shape \(3, 2\)",
        ),
        (memory[8:14].reshape(3, 2).view("i4"), TypeError, "dtype int32, but the result"),
        (read_only, ValueError, "read-only"),
        (memory[8:14].reshape(2, 3).T, ValueError, "C-contiguous"),
        (memory[5:11].reshape(3, 2), ValueError, "overlaps"),
        (torch.from_numpy(memory[8:14]), TypeError, "must be an ndarray, not Tensor"),
    ]:
        with pytest.raises(error, match=cause):
            to_numpy(source, (1, 0), out=out)
    assert memory.tolist() == list(range(32))
    assert to_numpy(source, (1, 0), out=memory[6:12].reshape(3, 2)).tolist() == [
        [0, 3],
        [1, 4],
        [2, 5],
    ]


@pytest.mark.parametrize("dtype", [None, "float16", "float64"])
def test_no_temporary_arrays(dtype):
    tensor = torch.ones(1000, 1000)
    tracemalloc.start()
    result = to_numpy(tensor, (1, 0), dtype=dtype)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.nbytes <= peak < result.nbytes + 200_000


def test_the_binding_checks_its_own_arguments():
    array = np.ones((4, 4), "f4").T
    for destination, cast in [
        (np.empty(15, "f4"), None),
        (np.dtype("f8"), None),
        (np.dtype("O"), 0),
    ]:
        with pytest.raises(ValueError, match="does not suit"):
            _C.copy(array, destination, cast, 1)
    for cast in (-1, 4, 8):
        with pytest.raises(ValueError, match="does not apply"):
            _C.copy(array, array.dtype, cast, 1)


def test_public_names():
    assert all(hasattr(lowerkit, name) for name in lowerkit.__all__)


def test_an_offset_into_a_storage_with_no_memory():
    lowerkit.to_numpy(torch.ones(1))  # the first call sets up the shortcut for small tensors
    assert lowerkit.to_numpy(torch._efficientzerotensor(6)[2:]).tolist() == [0] * 4
    with pytest.raises(lowerkit.UnreadableTensorError, match=r"torch\.func"):
        torch.func.functionalize(lambda x: lowerkit.to_numpy(x[2:]))(torch.ones(6))


def test_a_tensor_that_is_being_traced():
    seen = []

    def forward(x):
        seen.append(lowerkit.to_numpy(x, (1, 0), dtype=np.float16).tolist())
        return x + 1

    traced = jit.trace(forward, torch.tensor([[1.0, 2.0]]), check_trace=False)
    assert seen == [[[1], [2]]]
    assert traced(torch.zeros(1, 2)).tolist() == [[1, 1]]
