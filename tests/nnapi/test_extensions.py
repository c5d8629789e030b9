"""What a user adds to a serializer either runs or is refused."""

import functools

import pytest
import torch
from torch.backends._nnapi import prepare
from torch.backends._nnapi import serializer as stock

import support
from lowerkit import nnapi
from lowerkit.nnapi import serializer as ours
from nnapi.conversion import frozen, operations, sample, traced

STOCK = stock._NnapiSerializer


def add_tanh(self, node, *_):
    STOCK.add_pointwise_simple_unary_op(self, node, stock.NNAPI_OperationCode.TANH)


def with_tanh(adders):
    return adders | {"aten::relu": add_tanh}


def assert_relu_became_tanh(serializer=None):
    x = sample(2, 3)
    converted = prepare.convert_model_to_nnapi(traced(torch.relu, x), [x], serializer)
    torch.testing.assert_close(nnapi.run(converted, x), x.tanh())


@pytest.mark.parametrize("name", ["ADDER_MAP", "add_node", "add_qadd", "get_constant_value"])
def test_our_class_refuses_what_it_cannot_call(name):
    x, changed = sample(2), ours._NnapiSerializer(None)
    setattr(changed, name, add_tanh)
    for serializer in (type("Mine", (ours._NnapiSerializer,), {name: add_tanh})(None), changed):
        with pytest.raises(nnapi.ConversionError, match=f"it has {name}, .* derive it from"):
            serializer.serialize_model(frozen(torch.relu, x), [x])


def test_a_subclass_of_ours_may_have_names_of_its_own():
    class Mine(ours._NnapiSerializer):
        def add_note(self, serialized):
            return serialized._replace(script=["# mine", *serialized.script])

        def serialize_model(self, *arguments):
            return self.add_note(super().serialize_model(*arguments))

    x = sample(2)
    assert Mine(None).serialize_model(frozen(torch.tanh, x), [x]).script[0] == "# mine"


def test_a_subclass_made_under_the_target_runs_on_stock():
    with support.served_by("nnapi_convert", calls=0, fallbacks=2):

        class Mine(prepare._NnapiSerializer):
            ADDER_MAP = with_tanh(prepare._NnapiSerializer.ADDER_MAP)

        changed = prepare._NnapiSerializer(None)
        changed.ADDER_MAP = Mine.ADDER_MAP
        assert_relu_became_tanh(Mine(None))
        assert_relu_became_tanh(changed)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(STOCK.ADDER_MAP, "aten::relu", add_tanh),
        lambda patch: patch.setattr(STOCK, "ADDER_MAP", with_tanh(STOCK.ADDER_MAP)),
        lambda patch: patch.setattr(
            STOCK,
            "add_pointwise_simple_unary_op",
            functools.partialmethod(
                lambda self, node, _, add: add(self, node, stock.NNAPI_OperationCode.TANH),
                add=STOCK.add_pointwise_simple_unary_op,
            ),
        ),
    ],
    ids=["an entry", "the table", "a method"],
)
def test_the_target_leaves_a_changed_stock_alone(change, monkeypatch):
    x = sample(2, 3)
    change(monkeypatch)
    with support.served_by("nnapi_convert", "nnapi_serialize", calls=0, fallbacks=2):
        assert_relu_became_tanh()
        assert operations(stock.serialize_model(frozen(torch.relu, x), [x])) == ["TANH"]


def test_the_target_keeps_a_class_that_was_put_in_stocks_place(monkeypatch):
    mine = type("Mine", (STOCK,), {"ADDER_MAP": with_tanh(STOCK.ADDER_MAP)})
    monkeypatch.setattr(prepare, "_NnapiSerializer", mine)
    with support.served_by("nnapi_convert", calls=0, fallbacks=1):
        assert_relu_became_tanh()


def test_the_target_passes_on_the_config():
    x = sample(2, 3)
    module = frozen(lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.quint8), x)
    with support.served_by("nnapi_convert", calls=1):
        serializer = prepare._NnapiSerializer({"exact_quantize": True})
        assert "FLOOR" in operations(serializer.serialize_model(module, [x]))
