"""Seeded ONNX graphs that repeat a few blocks, made of what the optimizer folds and rewrites."""

import random

import numpy as np
import onnx_ir as ir

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class Builder:
    """Each step takes a float value of the shape [rows, 4], and gives another."""

    def __init__(self, rows, opset=18):
        self.rows, self.count = rows, 0
        self.input = ir.val("x", FLOAT, [rows, 4])
        self.graph = ir.Graph([self.input], [], nodes=[], opset_imports={"": opset}, name="main")
        self.random = random.Random(0)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def add(self, operator, /, *inputs, outputs=1, **attributes):
        values = [ir.Value(name=self.name()) for _ in range(outputs)]
        self.graph.append(ir.node(operator, inputs, attributes, outputs=values, name=self.name()))
        return values[0] if outputs == 1 else values

    def constant(self, data, dtype=np.int64):
        array = np.array(data, dtype)
        form = self.random.choice(["tensor", "listed", "initializer"])
        if form == "initializer":
            tensor = ir.tensor(array, name=self.name())
            value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
            self.graph.register_initializer(value)
            return value
        if form == "listed" and array.ndim < 2 and array.size and dtype in (np.int64, np.float32):
            name = f"value_{'int' if dtype is np.int64 else 'float'}{'s' * array.ndim}"
            return self.add("Constant", **{name: array.tolist()})
        return self.add("Constant", value=ir.tensor(array))

    def number(self):
        return self.constant(self.random.choice([0.0, -0.0, 1.0, 2.0]), np.float32)

    def finish(self, *outputs):
        self.graph.outputs.extend(outputs)
        return ir.Model(self.graph, ir_version=10)

    def step_arithmetic(self, x):
        operands = [x, self.random.choice([x, self.input, self.number(), self.number()])]
        self.random.shuffle(operands)
        return self.add(self.random.choice(["Add", "Mul", "Sub", "Div", "Min", "Max"]), *operands)

    def step_folded(self, x):
        operator = self.random.choice(["Add", "Div", "Pow"])
        value = self.add(operator, self.number(), self.add("Identity", self.number()))
        return self.add("Mul", x, self.add("CastLike", self.add("Cast", value, to=INT64), x))

    def step_weight(self, x):
        """Its data differs in each repeat, and is too large for a key."""
        width = self.random.choice([3, 8, 300, 2100])
        weight = self.constant(np.arange(4 * width).reshape(width, 4) + self.count, np.float32)
        wide = self.add("MatMul", x, self.add("Transpose", weight, perm=[1, 0]))
        return self.add("MatMul", wide, self.add(self.random.choice(["Identity", "Neg"]), weight))

    def step_identities(self, x):
        for _ in range(self.random.randint(1, 3)):
            x = self.add("Identity", x)
            x.shape = self.random.choice([None, ir.Shape([None, 4]), ir.Shape(["other", None])])
        return x

    def step_reshape(self, x):
        rows = self.add("Gather", self.add("Shape", x), self.constant([0]), axis=0)
        rows = self.add("Abs", self.add("Add", rows, self.constant([0])))
        middle = self.constant(self.random.choice([[4], [2, 2], [-1]]))
        moved = self.add("Reshape", x, self.add("Concat", rows, middle, axis=0))
        return self.add("Reshape", moved, self.add("Shape", self.random.choice([x, self.input])))

    def step_halves(self, x):
        middle = self.random.choice([2, 2, 1, 0])
        bounds = self.random.sample([(0, middle), (middle, 4), (0, middle)], 3)[:2]
        bounds = bounds if bounds[0] != bounds[1] else [(0, middle), (middle, 4)]
        parts = [self.add("Slice", x, *(self.constant([n]) for n in (*b, 1))) for b in bounds]
        return self.add("Concat", *parts, axis=1)

    def step_casts(self, x):
        to = self.random.choice([FLOAT, ir.DataType.FLOAT16, INT64])
        return self.add("Cast", self.add("Cast", x, to=to), to=FLOAT)

    def step_clips(self, x):
        x = self.add("Clip", self.add("Relu", x), self.number(), None)
        return self.add("Expand", x, self.random.choice([self.add("Shape", x), self.constant([4])]))

    def step_transposes(self, x):
        return self.add("Transpose", self.add("Transpose", x, perm=[1, 0]), perm=[1, 0])

    def step_optional_outputs(self, x):
        scale = self.constant([1, 2, 3, 4], np.float32)
        x, mean, _ = self.add("LayerNormalization", x, scale, None, outputs=3)
        x, _ = self.add("Dropout", x, self.number(), outputs=2)
        return self.add("Add", x, mean) if self.random.random() < 0.5 else x

    def step_sequence(self, x):
        pieces = self.add("SplitToSequence", x, self.constant(2), axis=1)
        picked = [self.add("SequenceAt", pieces, self.constant(i)) for i in (1, 0)]
        return self.add("ConcatFromSequence", self.add("SequenceConstruct", *picked), axis=1)

    def step_branch(self, x):
        outer, branches = self.graph, {}
        for name in "then_branch", "else_branch":
            self.graph = branches[name] = ir.Graph([], [], nodes=[], name=self.name())
            step = self.random.choice([self.step_folded, self.step_casts, self.step_halves])
            self.graph.outputs.append(step(x))
        self.graph = outer
        is_known = self.random.random() < 0.3
        total = self.number() if is_known else self.add("ReduceSum", x, keepdims=0)
        return self.add("If", self.add("Greater", total, self.number()), **branches)


STEPS = [name for name in vars(Builder) if name.startswith("step_")]


def random_model(seed):
    choices = random.Random(seed)
    builder = Builder(choices.choice([3, "rows", None]))
    blocks = [(choices.choice(STEPS), choices.random()) for _ in range(5)]
    x, outputs = builder.input, []
    for step, block_seed in blocks * 2 + choices.choices(blocks, k=5):
        builder.random.seed(block_seed)
        x = getattr(builder, step)(x)
        if choices.random() < 0.7:
            x.type, x.shape = ir.TensorType(FLOAT), ir.Shape([builder.rows, 4])
        if choices.random() < 0.1:
            outputs.append(x)
    return builder.finish(*outputs, builder.add("Neg", x))


def chain(step, repeats=3, rows=3, **options):
    """A model that takes one step several times, alike."""

    def build():
        builder = Builder(rows, **options)
        x = builder.input
        for _ in range(repeats):
            builder.random.seed(1)
            x = step(builder, x)
            x.type, x.shape = ir.TensorType(FLOAT), ir.Shape([rows, 4])
        return builder.finish(x)

    return build
