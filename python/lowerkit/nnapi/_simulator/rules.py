"""What NNAPI asks of a model's types and wiring, and the Android API level that each form needs.

Rules on shapes are in kernels.py, where the sizes are known.
"""

import math
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowerkit.nnapi import _codes
from lowerkit.nnapi._codes import FLOAT, INT, QUANT8, QUANT16, NNAPI_OperandCode
from lowerkit.nnapi._errors import InvalidModelError, require
from lowerkit.nnapi._simulator.decoding import SCALARS, Model, Operand, Operation

# PyTorch's loader calls functions of this level, such as ANeuralNetworksExecution_compute, whatever
# the model holds. So the table does not tell the older levels apart from it.
FIRST_LEVEL = 29
# Feature levels 6 and 7 have no API level of their own. Android 13 is the first to ship with them.
_UPDATED = 33

_LETTERS = {
    NNAPI_OperandCode.FLOAT32: "f",
    NNAPI_OperandCode.INT32: "i",
    NNAPI_OperandCode.BOOL: "b",
    FLOAT: "F",
    INT: "I",
    QUANT8: "Q",
    **dict.fromkeys(QUANT16, "Q"),
}


class Rule(NamedTuple):
    # The API level by the first input's letter in _LETTERS.
    types: dict[str, int]
    # The API level by a pattern for the letters of the other inputs. T is the first input's type,
    # and B a bias for it.
    forms: dict[str, int]
    # The result's scale and zero point: the input's ("same"), any ("free"), or these two.
    grid: str | tuple[float, int] = "same"
    result: str = "T"
    has_rank_limit: bool = True


def _from(level: int, types: str, form: str = "", **options: object) -> Rule:
    return Rule(dict.fromkeys(types, level), {form: level})._replace(**options)  # type: ignore[arg-type]


_UNIT = (1 / 256, 0)
_POOL = _from(29, "FQ", "i{9}b?")
_SUM = Rule({"F": 29, "Q": 29, "I": 30}, {"Ti": 29}, "free")
_EXTREME = _from(29, "FIQ", "T", grid="free", has_rank_limit=False)

RULES = {
    "ADD": _SUM,
    "MUL": _SUM,
    "SUB": _SUM,
    "DIV": _SUM._replace(types={"F": 29, "I": 30}),
    "MAXIMUM": _EXTREME,
    "MINIMUM": _EXTREME,
    "PRELU": _from(29, "FQ", "T", grid="free", has_rank_limit=False),
    "AVERAGE_POOL_2D": _POOL,
    "MAX_POOL_2D": _POOL,
    "CONV_2D": _from(29, "FQ", "TBi{7}(b(ii)?)?", grid="free"),
    "DEPTHWISE_CONV_2D": _from(29, "FQ", "TBi{8}(b(ii)?)?", grid="free"),
    "GROUPED_CONV_2D": _from(29, "FQ", "TBi{8}b", grid="free"),
    "TRANSPOSE_CONV_2D": _from(29, "FQ", "TBi{7}b", grid="free"),
    "FULLY_CONNECTED": _from(29, "FQ", "TBi", grid="free"),
    "BATCH_MATMUL": _from(_UPDATED, "FI", "Tbb"),
    **dict.fromkeys(["RELU", "RELU1", "RELU6"], _from(29, "FQ")),
    "LOGISTIC": _from(29, "FQ", grid=_UNIT),
    "TANH": _from(29, "FQ", grid=(1 / 128, 128)),
    "HARD_SWISH": _from(30, "FQ", grid="free", has_rank_limit=False),
    "ELU": _from(30, "F", "f", has_rank_limit=False),
    "FLOOR": _from(29, "F"),
    "ABS": Rule({"F": 29, "I": 30}, {"": 29}, has_rank_limit=False),
    "NEG": _from(29, "FI", has_rank_limit=False),
    **dict.fromkeys(["EXP", "LOG", "SQRT", "RSQRT"], _from(29, "F", has_rank_limit=False)),
    "SOFTMAX": _from(29, "FQ", "fi?", grid=_UNIT),
    "LOG_SOFTMAX": _from(29, "F", "fi", has_rank_limit=False),
    "MEAN": _from(29, "FQ", "Ii"),
    "QUANTIZE": _from(29, "F", grid="free", result="Q", has_rank_limit=False),
    "DEQUANTIZE": _from(29, "Q", result="F"),
    "CAST": _from(29, "FIQ", grid="free", result="[FIQ]", has_rank_limit=False),
    "RESHAPE": Rule({"F": 29, "Q": 29, "I": _UPDATED}, {"I": 29}),
    "EXPAND_DIMS": _from(29, "FIQ", "i", has_rank_limit=False),
    "TRANSPOSE": _from(29, "FQ", "I"),
    "STRIDED_SLICE": _from(29, "FQ", "IIIiii"),
    "CONCATENATION": _from(29, "FQ", "T*i", grid="free"),
    "GATHER": _from(29, "FIQ", "iI", has_rank_limit=False),
    "TILE": _from(29, "FIQ", "I", has_rank_limit=False),
    "PAD": _from(29, "FQ", "I"),
    "PAD_V2": _from(29, "FQ", "IV"),
    "MIRROR_PAD": _from(_UPDATED, "FIQ", "Ii", has_rank_limit=False),
    "RESIZE_BILINEAR": Rule({"F": 29, "Q": 29}, {"ii|(ii|ff)b": 29, "(ii|ff)bbb?": 30}),
    "RESIZE_NEAREST_NEIGHBOR": Rule({"F": 29, "Q": 29}, {"(ii|ff)b": 29, "(ii|ff)bbb?": 30}),
}
_ZERO_POINTS = {QUANT8: 255, _codes.QUANT16_ASYMM: 65535}


def _grid(operand: Operand) -> tuple[float, int]:
    return operand.scale, operand.zero_point


def _check_operand(operand: Operand) -> None:
    if operand.type in SCALARS:
        require(not operand.shape, "a scalar has dimensions")
    else:
        require(operand.shape, "a tensor has rank 0, which NNAPI reads as an unknown rank")
    if _LETTERS[operand.type] == "Q":
        require(0 < operand.scale < math.inf, f"the scale is {operand.scale}")
    else:
        require(operand.scale == 0 or operand.type == INT, "a type without a scale has one")
    highest = _ZERO_POINTS.get(operand.type, 0)
    require(0 <= operand.zero_point <= highest, f"the zero point is {operand.zero_point}")


def _check_scales(name: str, rule: Rule, inputs: Sequence[Operand], result: Operand) -> None:
    """For an operation with a quantized result."""
    first = inputs[0]
    wanted = _grid(first) if rule.grid == "same" else rule.grid
    require(
        wanted in ("free", _grid(result)) or result.type in QUANT16,
        f"the result must have the scale and zero point {wanted}, not {_grid(result)}",
    )
    has_bias = any("B" in form for form in rule.forms)
    if has_bias or name == "MUL":
        product = float(np.float32(first.scale) * np.float32(inputs[1].scale))
        if has_bias:
            require(
                math.isclose(inputs[2].scale, product, rel_tol=1e-6),
                "the scale of the bias must be that of the input times that of the weight",
            )
        else:
            require(
                result.scale > product, "the result's scale must exceed the product of the inputs'"
            )
    if name == "HARD_SWISH":  # a rule of Android's CPU kernel, which the header does not state
        require(
            result.scale > first.scale / 128, "the result's scale must exceed 1/128 of the input's"
        )


def _operation_level(operation: Operation, operands: Sequence[Operand]) -> int:
    rule = RULES.get(operation.name)
    if rule is None:
        raise InvalidModelError("neither serializer emits it, and the checker does not know it")
    require(operation.inputs and len(operation.outputs) == 1, "it needs inputs, and one output")
    inputs, result = [operands[index] for index in operation.inputs], operands[operation.outputs[0]]
    first, *others = (_LETTERS[operand.type] for operand in inputs)
    require(first in rule.types, f"it does not take {_codes.OPERAND_NAMES[inputs[0].type]}")
    meanings = str.maketrans(
        {"T": first, "B": "F" if first == "F" else "I", "V": "f" if first == "F" else "i"}
    )
    levels = [
        level
        for form, level in rule.forms.items()
        if re.fullmatch(form.translate(meanings), "".join(others))
    ]
    require(levels, f"its {len(inputs)} inputs fit none of its signatures")
    require(
        re.fullmatch(rule.result.translate(meanings), _LETTERS[result.type]),
        f"its result cannot be {_codes.OPERAND_NAMES[result.type]}",
    )
    highest = max(len(operand.shape) for operand in [*inputs, result])
    require(highest <= 4 or not rule.has_rank_limit, f"it has rank {highest}; the limit is 4")
    if inputs[0].type in QUANT16 and operation.name != "CAST":
        warnings.warn(
            f"NNAPI defines no {operation.name} for 16-bit tensors; only a vendor's driver may "
            "have one. It is evaluated like the 8-bit operation.",
            RuntimeWarning,
            stacklevel=1,
        )
    if _LETTERS[result.type] == "Q":
        _check_scales(operation.name, rule, inputs, result)
        if operation.name == "CAST" and inputs[0].type in QUANT16:
            levels.append(30)
    return max(*levels, rule.types[first])


def check_model(model: Model) -> int:
    """Raises InvalidModelError at the first broken rule. Returns the API level."""
    listed = model.inputs + model.outputs
    require(model.outputs, "the model has no outputs")
    require(len(set(listed)) == len(listed), "an operand is listed twice as an input or output")
    require(not model.values.keys() & set(listed), "an input or output is a constant")
    level, ready, place = FIRST_LEVEL, {*model.values, *model.inputs}, ""
    try:
        for index, operand in enumerate(model.operands):
            place = f"operand {index}"
            _check_operand(operand)
        for index, operation in enumerate(model.operations):
            place = f"operation {index} ({operation.name})"
            level = max(level, _operation_level(operation, model.operands))
            require(ready.issuperset(operation.inputs), "it reads an operand that has no value yet")
            require(ready.isdisjoint(operation.outputs), "it writes an operand that has a value")
            ready.update(operation.outputs)
    except InvalidModelError as error:
        raise InvalidModelError(f"{place}: {error}") from None
    require(ready.issuperset(model.outputs), "no operation writes one of the outputs")
    return level
