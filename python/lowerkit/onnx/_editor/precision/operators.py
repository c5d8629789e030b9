"""What the rules need to know about operators, beyond their schemas."""

from lowerkit.onnx._editor.precision.steps import LINK


def _named(text: str) -> frozenset[str]:
    return frozenset(text.split())


GATHERS = _named("Gather GatherElements GatherND")
CASTS = _named("Cast CastLike")
# Each element of the result is an element of an input.
MOVES = (GATHERS | CASTS | {LINK}) | _named(
    """Compress Concat ConcatFromSequence DepthToSpace Dropout Expand Flatten Identity Optional
    OptionalGetElement Pad Reshape ScatterElements ScatterND SequenceAt SequenceConstruct
    SequenceErase SequenceInsert Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose
    Trilu Unsqueeze Where"""
)
# Whole numbers stay whole numbers.
COUNTING = MOVES | _named(
    "Abs Add Clip CumSum Max Min Mul Neg Range ReduceMax ReduceMin ReduceProd ReduceSum Sub Sum"
)
ROUNDING = _named("Ceil Floor Mod Round")
# Each gives its input that holds angles, or coordinates.
ANGLES_AT = {"Cos": 0, "Sin": 0, "Tan": 0}
COORDINATES_AT = {"GridSample": 1, "MaxRoiPool": 1, "RoiAlign": 1}
# Work on single numbers and their sums, which is cheap in any type.
ARITHMETIC = (COUNTING | ROUNDING | ANGLES_AT.keys()) | _named(
    "Acos Acosh AffineGrid Asin Atanh Div Exp Log Mean Pow Reciprocal ReduceMean Sqrt"
)
COMPARISONS = _named("Equal Greater GreaterOrEqual Less LessOrEqual")
# Each gives the input whose size it shrinks.
SHRINKING = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0}
MATRIX_PRODUCTS = _named("Einsum MatMul")
# The result grows with each of the first two inputs.
PRODUCTS = _named("Conv ConvTranspose Div Einsum Gemm MatMul Mul")
SUMS = _named("AveragePool GlobalAveragePool ReduceMean ReduceSum")
NORMS = _named("ReduceL2 ReduceSumSquare")
# The result is of an ordinary size, whatever the input's.
BOUNDED = _named(
    """Acos Acosh Asin Atan Atanh BatchNormalization Cos Erf GroupNormalization HardSigmoid Hardmax
    InstanceNormalization LayerNormalization Log LpNormalization MeanVarianceNormalization
    RMSNormalization Sigmoid Sign Sin Softmax Softsign Tanh"""
)
QUANTIZING = _named(
    "DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear"
)
INTEGER_PRODUCTS = _named("ConvInteger MatMulInteger")
# onnxruntime's CPU runs most float16 nodes in float32, between casts. It cannot for these.
WITHOUT_FLOAT16_KERNEL = _named(
    """BlackmanWindow EyeLike HammingWindow HannWindow MeanVarianceNormalization MelWeightMatrix
    RandomNormal RandomUniform"""
)
