"""Puts a folder of models, and damaged copies of them, through stock and through onnx_io.

    PYTHONPATH=tests python -m onnx_io.corpus [FOLDER] [--copies N]

The folder is by default that of the test models in the onnx package. Most of those have no
weights, so their inputs become weights too, and a weight of any size counts as large.
"""

import argparse
import collections
import math
import multiprocessing
import random
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import lowerkit
from lowerkit.onnx._file import protos
from onnx_io import kit

SHIPPED = Path(onnx.__file__).parent / "backend" / "test"


def with_weights(model, rng):
    model = kit.copy_of(model)
    graph, known = model.graph, {tensor.name for tensor in model.graph.initializer}
    for value in list(graph.input):
        kind = value.type.tensor_type
        shape = [dim.dim_value for dim in kind.shape.dim]
        if value.name in known or kind.elem_type in (0, TensorProto.STRING):
            continue
        if not 0 < math.prod(shape) < 20_000:
            continue
        numbers = np.array([rng.randint(0, 3) for _ in range(math.prod(shape))]).reshape(shape)
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        tensor = numpy_helper.from_array(numbers.astype(dtype), value.name)
        if kind.elem_type in (TensorProto.FLOAT, TensorProto.INT64) and rng.random() < 0.2:
            tensor = helper.make_tensor(value.name, kind.elem_type, shape, numbers.flatten())
        graph.input.remove(value)
        if rng.random() < 0.3 or model.ir_version < 4:
            graph.node.insert(0, helper.make_node("Constant", [], [value.name], value=tensor))
        else:
            graph.initializer.append(tensor)
    if rng.random() < 0.7:  # so that inference has something to find out
        for output in graph.output:
            for dim in output.type.tensor_type.shape.dim:
                dim.Clear()
    return model


TENSOR_DAMAGE = [
    lambda t: setattr(t, "raw_data", t.raw_data[:-1]),
    lambda t: setattr(t, "raw_data", t.raw_data + b"\0" * 8),
    lambda t: setattr(t, "raw_data", b""),
    lambda t: t.ClearField("raw_data"),
    lambda t: t.ClearField("data_type"),
    lambda t: t.ClearField("name"),
    lambda t: setattr(t, "data_type", TensorProto.STRING),
    lambda t: setattr(t, "data_type", TensorProto.UINT32),
    lambda t: setattr(t, "data_type", TensorProto.INT32),
    lambda t: setattr(t, "data_type", 99),
    lambda t: t.dims.append(0),
    lambda t: t.dims.append(2),
    lambda t: t.dims.extend([-1, -1]),
    lambda t: t.float_data.append(1),
    lambda t: t.int64_data.append(1),
    lambda t: t.string_data.append(b"a"),
    lambda t: setattr(t.segment, "end", 1 << 20),
    lambda t: setattr(t, "data_location", TensorProto.EXTERNAL),
    lambda t: setattr(t, "data_location", TensorProto.DEFAULT),
    lambda t: t.external_data.add(key="location", value="weights.bin"),
    lambda t: t.MergeFromString(b"\xf8\x07\x01"),
]
NODE_DAMAGE = [
    lambda n: n.input.reverse(),
    lambda n: n.input.append("absent"),
    lambda n: n.input.extend(n.input[:1]),
    lambda n: setattr(n, "op_type", "Absent"),
    lambda n: setattr(n, "domain", "absent"),
    lambda n: [attribute.ClearField("type") for attribute in n.attribute],
    lambda n: n.MergeFromString(b"\xf8\x07\x01"),
]


def damaged(model, rng):
    model, kind = kit.copy_of(model), rng.randrange(4)
    tensors = [tensor for tensor, _ in protos.all_tensors(model)]
    if kind < 2 and tensors:
        for damage in rng.sample(TENSOR_DAMAGE, kind + 1):
            damage(rng.choice(tensors))
    elif kind == 2 and model.graph.node:
        rng.choice(NODE_DAMAGE)(rng.choice(model.graph.node[-3:]))
    else:
        content = bytearray(model.SerializeToString())
        at = rng.randrange(min(len(content), rng.choice([300, 1 << 30])))
        changed = bytes([content[at] ^ 1 << rng.randrange(8)])
        content[at : rng.choice([at + 1] * 6 + [at, len(content)])] = changed
        return bytes(content)
    return model.SerializeToString()


def on_file(function):
    def call(content, folder):
        (path := folder / "model.onnx").write_bytes(content)
        return function(path)

    return call


FILE_CALLS = {
    "load": on_file(lambda path: onnx.load(path)),
    "check path": on_file(lambda path: onnx.checker.check_model(path)),
    "full check path": on_file(lambda path: onnx.checker.check_model(path, True)),
    "infer path": on_file(lambda path: onnx.shape_inference.infer_shapes_path(path)),
}
PROTO_CALLS = {
    "size": lambda model, _: model.ByteSize(),
    "check": lambda model, _: onnx.checker.check_model(model),
    "full check": lambda model, _: onnx.checker.check_model(model, True),
    "infer": lambda model, _: onnx.shape_inference.infer_shapes(model, data_prop=True),
    "strict infer": lambda model, _: onnx.shape_inference.infer_shapes(model, True, True),
    "save": lambda model, folder: onnx.save(model, folder / "model.onnx"),
    "save with data": lambda model, folder: onnx.save(
        model, folder / "model.onnx", save_as_external_data=True, location="d", size_threshold=64
    ),
}


def _outcomes(content, folder):
    found = {name: kit.outcome(call, content, folder) for name, call in FILE_CALLS.items()}
    try:
        model = onnx.load_from_string(content)
    except Exception:
        return found
    return found | {name: kit.outcome(call, model, folder) for name, call in PROTO_CALLS.items()}


def _compare(contents, folder, pipe):
    signal.alarm(60)
    for content in contents:
        expected = _outcomes(content, folder)
        pipe.send(None)
        with lowerkit.patched("onnx_io"), kit.any_size_is_large():
            before = lowerkit.status()["onnx_io"].hooks
            found = _outcomes(content, folder)
            after = lowerkit.status()["onnx_io"].hooks
        counts = {name: after[name].calls - before[name].calls for name in after}
        counts["refused by stock's full check"] = expected["full check path"][0] is not None
        pipe.send((counts, [name for name in expected if found[name] != expected[name]]))


def compare(path, copies, folder):
    """Gives counts and differences. A child does the work, since damage can crash stock."""
    rng, counts, differences = random.Random(str(path.parts[-2:])), collections.Counter(), []
    original = path.read_bytes()
    model = with_weights(onnx.load_from_string(original), rng)
    contents = [original, model.SerializeToString(), *(damaged(model, rng) for _ in range(copies))]
    done = 0
    while done < len(contents):
        ours, theirs = multiprocessing.Pipe()
        work = contents[done:], folder / "out", theirs
        (child := multiprocessing.get_context("fork").Process(target=_compare, args=work)).start()
        theirs.close()
        for number in range(done, len(contents)):
            done, has_stock_ended = number + 1, False
            try:
                has_stock_ended = ours.recv() is None
                served, names = ours.recv()
            except EOFError:
                counts["crashed stock"] += not has_stock_ended
                differences += [f"{path}, copy {number}: a crash"] * has_stock_ended
                break
            counts.update(served, models=1)
            differences += [f"{path}, copy {number}: {name}" for name in names]
        child.join()
    return counts, differences


def sweep(paths, copies):
    counts, differences = collections.Counter(), []
    onnx.defs.has("Add")  # loads the schemas once, and not in each child
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            more, found = compare(path, copies, Path(folder))
            counts.update(more)
            differences += found
    return counts, differences


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=SHIPPED)
    parser.add_argument("--copies", type=int, default=6, help="damaged ones of each model")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.rglob("*.onnx"))):
        parser.error(f"there is no model below {options.folder}")
    counts, differences = sweep(paths, options.copies)
    print(*differences, f"{len(paths)} files: {dict(counts)}", sep="\n")
    sys.exit(bool(differences))
