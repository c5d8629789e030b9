"""Loading, checking, inferring and measuring give stock's results and errors."""

import os
import random
import sys
import threading
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import lowerkit
from lowerkit._collector import collector_paused
from lowerkit.onnx._io.outline import field_header
from onnx_io import corpus, kit
from onnx_io.kit import WIDTH, Case, assert_all_like_stock, assert_like_stock
from support import output_of

HOOKS = {"load": "load", "size": "size", "check": "check", "infer": "shapes", "save": "save"}


def hook_of(call):
    return [hook for word, hook in HOOKS.items() if word in call.split()]


def cases_for(model, names=None, *, label=(), served=hook_of, fallbacks=0):
    """A case for each of these calls. `model` may be a file's bytes."""
    content = model if isinstance(model, bytes) else model.SerializeToString()
    return {
        (*label, name): Case(
            call, content if name in corpus.FILE_CALLS else model, served(name), fallbacks
        )
        for name, call in (corpus.FILE_CALLS | corpus.PROTO_CALLS).items()
        if names is None or name in names
    }


def test_weights_in_every_place_and_field(tmp_path):
    results = assert_all_like_stock(cases_for(kit.weights_everywhere()), tmp_path)
    assert [error for error in results.values() if isinstance(error, tuple)] == []


def test_python_holds_only_one_weight_at_a_time(tmp_path):
    """Stock serializes the model, or reads the file, into one object."""
    model = kit.weights_everywhere()
    onnx.save(model, path := tmp_path / "model.onnx")
    calls = corpus.PROTO_CALLS | {
        "load": lambda *_: onnx.load(path),
        "check path": lambda *_: onnx.checker.check_model(path),
    }
    with lowerkit.patched("onnx_io"):
        for name in "full check", "size", "save", "infer", "load", "check path":
            calls[name](model, tmp_path)
            tracemalloc.start()
            try:
                calls[name](model, tmp_path)
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
            assert peak < 0.6 * path.stat().st_size, name


def test_no_call_keeps_the_weights_alive_until_a_collection(tmp_path):
    model = kit.plain()
    tensor = model.graph.initializer[0]
    with lowerkit.patched("onnx_io"), collector_paused():
        before = sys.getrefcount(model), sys.getrefcount(tensor)
        for name, call in corpus.PROTO_CALLS.items():
            call(model, tmp_path)
            assert (sys.getrefcount(model), sys.getrefcount(tensor)) == before, name


def test_what_the_checker_says_about_a_weight_it_still_says(tmp_path):
    cases = {}
    for number, damage in enumerate(corpus.TENSOR_DAMAGE):
        damage(tensor := (model := kit.plain(width=2)).graph.initializer[0])
        names = ["check", "full check", "strict infer", "size", "save", "load"]
        cases |= cases_for(
            model, names + ["check path"] * (not tensor.external_data), label=[number]
        )
    with kit.any_size_is_large():
        results = assert_all_like_stock(cases, tmp_path)
    assert len({results[number, "check"] for number in range(len(corpus.TENSOR_DAMAGE))}) > 6


def test_an_invalid_model_is_refused_on_the_fast_path(tmp_path):
    (model := kit.plain()).graph.initializer[0].float_data.append(1)
    kind, text = assert_like_stock(corpus.PROTO_CALLS["check"], model, tmp_path, ["check"])
    assert kind is onnx.checker.ValidationError
    assert "one and only one value field" in text


def test_sparse_indices_are_still_read(tmp_path):
    count = 5000
    indices = numpy_helper.from_array(np.arange(count)[::-1].copy(), "indices")
    sparse = helper.make_sparse_tensor(kit.weight("s", shape=[count]), indices, [count])
    (model := kit.plain()).graph.sparse_initializer.append(sparse)
    for call, given in ("check", model), ("check path", model.SerializeToString()):
        call = (corpus.PROTO_CALLS | corpus.FILE_CALLS)[call]
        assert "not in sorted order" in assert_like_stock(call, given, tmp_path, ["check"])[1]


def resizing(through_function):
    """Inference reads the scales, and so finds the output's shape."""
    scales = numpy_helper.from_array(np.array([1, 2], np.float32), "scales")
    resize = helper.make_node("Resize", ["i", "", "by"], ["o"])
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("lib", 1)]
    inner = helper.make_function("lib", "Inner", ["i", "by"], ["o"], [resize], imports)
    call = helper.make_node("Inner", ["a", "b"], ["c"], domain="lib")
    outer = helper.make_function("lib", "Outer", ["a", "b"], ["c"], [call], imports)
    last = helper.make_node("Resize", ["h", "", "scales"], ["y"])
    if through_function:
        last = helper.make_node("Outer", ["h", "scales"], ["y"], domain="lib")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), last]
    return kit.model_of(nodes, [kit.weight("w"), scales], [inner, outer], output=[None, None])


@pytest.mark.parametrize("through_function", [False, True])
def test_a_weight_that_inference_reads_stays_in(tmp_path, through_function):
    with kit.any_size_is_large():
        model = resizing(through_function)
        inferred = assert_like_stock(corpus.PROTO_CALLS["infer"], model, tmp_path, ["shapes"])
        assert (
            assert_like_stock(corpus.PROTO_CALLS["full check"], model, tmp_path, ["check"]) is None
        )
    shape = onnx.load_from_string(inferred).graph.output[0].type.tensor_type.shape
    assert [dim.dim_value for dim in shape.dim] == [1, 2 * WIDTH]


def test_a_long_list_of_sizes_is_read(tmp_path):
    count = 3000
    sizes = numpy_helper.from_array(np.ones(count, np.int64), "sizes")
    split = helper.make_node("Split", ["w", "sizes"], ["y", *map(str, range(count - 1))])
    model = kit.model_of([split], [kit.weight("w", shape=(count, 100)), sizes], output=None)
    inferred = assert_like_stock(corpus.PROTO_CALLS["strict infer"], model, tmp_path, ["shapes"])
    assert len(onnx.load_from_string(inferred).graph.value_info) >= count - 1


@pytest.mark.parametrize("output", ["new.onnx", "absent/new.onnx", "."])
def test_inference_to_another_path(tmp_path, output):
    def call(model, folder):
        (folder / "old.onnx").write_bytes(model.SerializeToString())
        onnx.shape_inference.infer_shapes_path(folder / "old.onnx", output_path=folder / output)

    assert_like_stock(call, kit.plain(), tmp_path, ["shapes"] * (output == "new.onnx"))


@pytest.mark.parametrize("is_missing", [False, True])
def test_a_model_with_both_weights_and_a_data_file(tmp_path, is_missing):
    model = kit.weights_everywhere()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    if is_missing:
        (tmp_path / "data").unlink()
    path = tmp_path / "m.onnx"
    loaded = assert_like_stock(lambda *_: onnx.load(path), None, tmp_path, ["load"])
    verdict = assert_like_stock(lambda *_: onnx.checker.check_model(path), None, tmp_path)
    assert (isinstance(loaded, tuple), verdict is not None) == (is_missing, is_missing)
    assert_like_stock(lambda *_: onnx.load(path, None, False), None, tmp_path, ["load"])


def field(number, *content):
    return field_header(number, sum(map(len, content))) + b"".join(content)


def padded(number, content):
    """With a length of seven bytes."""
    length = bytes(len(content) >> 7 * at & 0x7F | 0x80 * (at < 6) for at in range(7))
    return bytes([number << 3 | 2]) + length + content


LARGE = kit.weight("z", shape=(100, 100)).SerializeToString()
ODD_ENDINGS = {
    "a cut": lambda whole: whole[:-3000],
    "a tag of zero": lambda whole: whole + b"\0",
    "a padded length": lambda whole: whole + padded(7, field(5, LARGE)),
    "a tensor in two pieces": lambda whole: (
        whole + field(7, field(1, field(5, field(5, LARGE), field(5, field(4, bytes(1 << 16))))))
    ),
    "a part of a float": lambda whole: whole + field(7, field(5, field(4, bytes(1001)))),
    "a part of an integer": lambda whole: whole + field(7, field(5, field(7, b"\x80" * 1000))),
    "a broken name": lambda whole: whole + field(8, b"\x0a\x05a"),
}


def test_a_file_that_parsers_may_disagree_on_is_stocks(tmp_path):
    cases, whole = {}, kit.plain(width=2).SerializeToString()
    for name, end in ODD_ENDINGS.items():
        cases |= cases_for(
            end(whole), corpus.FILE_CALLS, label=[name], served=lambda _: (), fallbacks=1
        )
    with kit.any_size_is_large():
        assert_all_like_stock(cases, tmp_path)


def test_a_graph_in_two_pieces_is_merged(tmp_path):
    content = kit.plain().SerializeToString() + field(7, field(5, LARGE)) + b"\xf8\x07\x01"
    assert_all_like_stock(cases_for(content, corpus.FILE_CALLS), tmp_path)


@pytest.mark.parametrize("where", ["model", "name"])
def test_what_protobuf_cannot_copy_is_stocks(tmp_path, where):
    model = kit.plain()
    if where == "model":
        model.MergeFromString(b"\xf8\x07\x01")
    else:
        model.graph.initializer[0].MergeFromString(field(8, b"\xff"))
    cases = cases_for(model, ["check", "infer", "save"], served=lambda _: (), fallbacks=1)
    assert_all_like_stock(cases, tmp_path)


def test_subgraphs_around_the_depth_where_parsers_stop(tmp_path):
    cases = {}
    for depth in 30, 32, 33, 34:
        graph = (model := kit.plain(width=2)).graph
        for _ in range(depth):
            graph = graph.node.add(op_type="If").attribute.add(name="g", type=5).g
        graph.initializer.add().MergeFromString(LARGE)
        cases |= cases_for(model, label=[depth], served=hook_of if depth == 30 else lambda _: None)
    with kit.any_size_is_large():
        assert_all_like_stock(cases, tmp_path)


BAD_CALLS = [
    lambda model, folder: onnx.load(folder / "absent.onnx"),
    lambda model, folder: onnx.load(folder),
    lambda model, folder: onnx.load("a\0b"),
    lambda model, folder: onnx.load(None),
    lambda model, folder: onnx.load(),
    lambda model, folder: onnx.load(folder / "absent.onnx", "yaml"),
    lambda model, folder: onnx.checker.check_model(folder / "absent.onnx"),
    lambda model, folder: onnx.checker.check_model(model, colour=1),
    lambda model, folder: onnx.checker.check_model(None),
    lambda model, folder: onnx.shape_inference.infer_shapes("model.onnx"),
    lambda model, folder: onnx.shape_inference.infer_shapes_path(model),
    lambda model, folder: onnx.shape_inference.infer_shapes_path(folder / "absent.onnx"),
    lambda model, folder: onnx.save(None, folder / "model.onnx"),
    lambda model, folder: onnx.save(model, folder / "absent" / "model.onnx"),
    lambda model, folder: onnx.save(model, folder),
    lambda model, folder: onnx.save(model, None),
    lambda model, folder: onnx.save(model, ""),
    lambda model, folder: onnx.save(model, folder / "model.onnx", "yaml"),
]


def test_a_bad_call_gets_stocks_error(tmp_path):
    model = kit.plain()
    cases = {number: Case(call, model) for number, call in enumerate(BAD_CALLS)}
    for kind, _ in assert_all_like_stock(cases, tmp_path).values():
        assert issubclass(kind, Exception)


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(path := tmp_path / "pipe.onnx")
    content = kit.plain().SerializeToString()
    (writer := threading.Thread(target=path.write_bytes, args=[content])).start()
    with lowerkit.patched("onnx_io"):
        is_alike = onnx.load(path).SerializeToString() == content
    writer.join()
    assert is_alike


def test_a_small_model_is_left_to_stock_without_a_word(tmp_path):
    model = kit.model_of([helper.make_node("Relu", ["x"], ["y"])])
    assert_all_like_stock(
        cases_for(model, ["check", "infer", "size", "load"], served=lambda _: ()), tmp_path
    )


def test_names_that_were_imported_before_are_served_and_given_back():
    code = """
        import onnx, lowerkit, pickle, sys
        from onnx import save
        stock, names = [save], dict(vars(onnx.ModelProto))
        lowerkit.patch()
        print(save is onnx.save is pickle.loads(pickle.dumps(onnx.save_model)), save in stock)
        print("torch" in sys.modules, "lowerkit.onnx._io" in sys.modules)
        lowerkit.unpatch()
        print(save is onnx.save is stock[0], names == dict(vars(onnx.ModelProto)))
    """
    assert output_of(code).split() == ["True", "False", "False", "False", "True", "True"]


def test_some_of_onnxs_test_models_and_damaged_copies():
    small = [path for path in sorted(corpus.SHIPPED.rglob("*.onnx")) if path.stat().st_size < 2000]
    counts, differences = corpus.sweep(random.Random(0).sample(small, 3), copies=4)
    assert differences == []
    assert min(counts[f"model_{hook}"] for hook in HOOKS.values()) > counts["models"] / 4
    assert counts["refused by stock's full check"] > counts["models"] / 10


@pytest.mark.sweep
def test_a_model_above_2_gib_gets_stocks_errors(tmp_path):
    model, content = kit.plain(), bytes(1 << 28)
    for index in range(8):
        model.graph.initializer.add(
            name=str(index), data_type=TensorProto.UINT8, dims=[len(content)], raw_data=content
        )

    def error_of(name):
        try:
            corpus.PROTO_CALLS[name](model, tmp_path)
        except Exception as error:
            return type(error), str(error)

    for name in "check", "save":
        expected = error_of(name)
        with lowerkit.patched("onnx_io"):
            before = lowerkit.status()["onnx_io"].fallbacks
            assert error_of(name) == expected
            assert expected or lowerkit.status()["onnx_io"].fallbacks == before + 1
