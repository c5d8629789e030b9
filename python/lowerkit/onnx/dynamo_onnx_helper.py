"""onnxruntime's DynamoOnnxHelper, with edits that keep a model valid and take linear time.

The examples share this model, and the helper that `example()` makes for it:

    >>> import onnx
    >>> def example():
    ...     return DynamoOnnxHelper(onnx.parser.parse_model('''
    ...         <ir_version: 10, opset_import: ["": 18, "lib": 1]>
    ...         main (float[1,2] x) => (float[1,2] y) <float[2,2] w = {1, 2, 3, 4}> {
    ...             t = Transpose(w)  a = MatMul(x, t)  b = Dropout(a)
    ...             k = Constant<value_float = 2.0>()  y = lib.Linear_lm_head(k, k, b)
    ...         }
    ...         <domain: "lib", opset_import: ["": 18]>
    ...         Linear_lm_head (scale, bias, h) => (y) { s = Mul(h, scale)  y = Add(s, bias) }
    ...     '''))
    >>> def operators(helper):
    ...     return [node.op_type for node in helper.model.graph.node]
"""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from lowerkit import _extras

_extras.require("onnx-edit", "onnx")

from onnx import ModelProto, TensorProto

from lowerkit._collector import collector_paused
from lowerkit.onnx._editor.edits import (
    constants,
    initializers,
    inlining,
    lm_head,
    metadata,
    outputs,
    removal,
    renaming,
    transposes,
)
from lowerkit.onnx._editor.edits.calls import NoMatchError
from lowerkit.onnx._editor.model_view import ModelView, forget_caches
from lowerkit.onnx._editor.precision import conversion
from lowerkit.onnx._editor.storage import loading, saving, weights

__all__ = ["DynamoOnnxHelper"]

_ADDER = "_initializer_adder"


@contextlib.contextmanager
def _editing(helper: "DynamoOnnxHelper", *, is_strict: bool = False) -> Iterator[ModelProto]:
    # Not a method: the hook lends our public methods to onnxruntime's own class.
    try:
        with collector_paused():
            yield helper.model.model
    except NoMatchError as error:
        # onnxruntime's own methods ignore a name that matches nothing.
        if is_strict:
            raise
        warnings.warn(f"nothing was changed: {error}", stacklevel=4)
    finally:
        forget_caches(helper.model)
        vars(helper).pop(_ADDER, None)


class DynamoOnnxHelper:
    """Edits `helper.model.model` in place. An edit that is refused changes nothing.

    Args:
        model: The model to edit. It is not copied. For a file, use `load`.

    Example:
        >>> helper = DynamoOnnxHelper(example().model.model)
        >>> helper.remove_dropout_layer()
        >>> helper.save("edited.onnx")
    """

    def __init__(self, model: ModelProto) -> None:
        self.model = ModelView(model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Self:
        """Open a model, and leave its weights on disk.

        Args:
            path: A binary model, or one in a text format of onnx, which its extension names.
            *args: Further arguments for the constructor of a subclass.
            **kwargs: The same, by name.

        Raises:
            ValueError: The file is no whole ONNX model, or its data is outside its folder.
            OSError: The model or one of its data files cannot be read.

        Example:
            >>> example().save("model.onnx")
            >>> DynamoOnnxHelper.load("model.onnx").model.graph.name
            'main'
        """
        model, origin = loading.load(os.fsdecode(path))
        helper = cls(model, *args, **kwargs)
        helper.model.origin = origin
        return helper

    def save(self, path: str | os.PathLike[str], external_data: bool | None = None) -> None:
        """Write the model. Until it is whole, the path keeps what it held.

        Args:
            path: Where to write. It may be the path that the model was loaded from.
            external_data: True puts the weights in a data file, and False in the model's own
                file. None leaves them where they were, unless the model has outgrown 2 GiB.

        Raises:
            ValueError: The name promises another format, the write would damage another model,
                or a file has changed since `load`.
            ModelTooLargeError: `external_data` is false, and the model takes over 2 GiB.

        Example:
            >>> example().save("model.onnx", external_data=True)
        """
        origin = vars(self.model).get("origin")
        saving.save(self.model.model, origin, os.fsdecode(path), external_data)

    def load_weights(self) -> None:
        """Read all weights into the model, for code that needs a complete ModelProto.

        Example:
            >>> example().save("model.onnx")
            >>> helper = DynamoOnnxHelper.load("model.onnx")
            >>> helper.load_weights()
            >>> onnx.checker.check_model(helper.model.model)
        """
        weights.load_all(self.model.model)

    def update_edges(self, edge_mapping: Mapping[str, str]) -> None:
        """Rename values, all at once. An inner value that has one of the new names gives way.

        Args:
            edge_mapping: The new name for each old one.

        Raises:
            ValueError: Two values would get one name, or one that an input or output keeps.

        Example:
            >>> helper = example()
            >>> helper.update_edges({"x": "tokens"})
            >>> helper.model.graph.input[0].name
            'tokens'
        """
        with _editing(self) as model:
            renaming.rename(model, edge_mapping)

    def unroll_function(self, func_name: str) -> None:
        """Replace every call of the function with its body, and remove the function.

        If the main graph calls it just once, that call's values take the parameters' names.

        Args:
            func_name: The function's whole name. One that matches nothing gives a warning.

        Example:
            >>> helper = example()
            >>> helper.unroll_function("Linear_lm_head")
            >>> operators(helper)[-2:]
            ['Mul', 'Add']
        """
        with _editing(self) as model:
            inlining.unroll(model, func_name)

    def remove_function(self, func_name: str, input_id: int, output_id: int) -> None:
        """Remove each node whose type contains a text, and join an input to an output.

        Args:
            func_name: The text. One that matches nothing gives a warning.
            input_id: The index of the input that the node's readers get instead.
            output_id: The index of the output that they read. If another is read, the node stays.

        Example:
            >>> helper = example()
            >>> helper.remove_function("Drop", 0, 0)
            >>> operators(helper)
            ['Transpose', 'MatMul', 'Constant', 'Linear_lm_head']
        """
        with _editing(self) as model:
            if kept := removal.remove_function(model, func_name, input_id, output_id).kept:
                warnings.warn(
                    f"kept {kept} of the nodes that match {func_name!r}: "
                    "another of their outputs is in use",
                    stacklevel=2,
                )

    def remove_dropout_layer(self) -> None:
        """Remove each dropout that has no effect. One that trains, or whose mask is read, stays.

        Example:
            >>> helper = example()
            >>> helper.remove_dropout_layer()
            >>> "Dropout" in operators(helper)
            False
        """
        with _editing(self) as model:
            removal.remove_dropout(model)

    def remove_lm_head_layer(self) -> None:
        """Return the hidden states in place of the logits. The output keeps its name.

        The head is the function `Linear_lm_head`, or else the last product with a matrix that has a
        column for each row of an embedding table. A model with neither gives a warning.

        Example:
            >>> helper = example()
            >>> helper.remove_lm_head_layer()
            >>> "Linear_lm_head" in operators(helper)
            False
        """
        if lm_head.is_a_function(self.model.model):
            self.remove_function(*lm_head.FUNCTION)
            return
        with _editing(self) as model:
            lm_head.remove_by_structure(model)

    def keep_outputs(self, names: Iterable[str]) -> None:
        """Make these values the outputs, and drop the nodes, weights and inputs that none needs.

        Args:
            names: Values of the main graph, in the order that the outputs are to have.

        Raises:
            LookupError: A name matches nothing. The message has the near names.

        Example:
            >>> helper = example()
            >>> helper.keep_outputs(["a"])
            >>> operators(helper)
            ['Transpose', 'MatMul']
        """
        with _editing(self, is_strict=True) as model:
            for name in outputs.keep_outputs(model, names).shapeless:
                warnings.warn(outputs.no_shape_warning(name), stacklevel=2)

    def convert_precision(
        self, dtype: Any, *, convert_io: bool = False, keep: Iterable[str] = ()
    ) -> str:
        """Convert the weights and the arithmetic to another float type.

        What would overflow or vanish stays in float32. Functions are inlined, unless they are kept.

        Args:
            dtype: "float16", "bfloat16" or "float32", or that type of NumPy, torch or ONNX.
            convert_io: Whether the model's inputs and outputs get the new type too.
            keep: Operator types and node names that are to keep their types.

        Returns:
            A summary of what was converted, what was kept, and why.

        Raises:
            LookupError: A name in `keep` matches nothing. The message has the near names.
            ValueError: The type is none of the three, or the model cannot be converted.

        Example:
            >>> print(example().convert_precision("float16", keep=["Add"]))
            inlined 1 function
            converted 4 nodes and 1 constant to float16
            kept 1 Constant, 1 Add in float32: as asked
        """
        with _editing(self, is_strict=True) as model:
            return "\n".join(conversion.convert(model, dtype, convert_io, keep))

    def add_initializer(
        self, name: str, data_type: int, dims: Sequence[int], vals: Any, raw: bool = True
    ) -> TensorProto:
        """Add an initializer to the main graph.

        Args:
            name: A new name, or that of an input, which then has this default.
            data_type: One of the types of `onnx.TensorProto`. The values are cast to it.
            dims: The shape.
            vals: An array, a torch tensor, a list or raw bytes.
            raw: Whether to store the values in `raw_data`, and not in their type's own field.

        Returns:
            The tensor, of which the graph holds a copy.

        Example:
            >>> example().add_initializer("bias", onnx.TensorProto.FLOAT, [2], [0.5, 1.5]).dims
            [2]
        """
        tensor = initializers.make_tensor(name, data_type, dims, vals, raw)
        vars(self).setdefault(_ADDER, initializers.Adder()).add(self.model.model, tensor)
        forget_caches(self.model)
        return tensor

    def convert_constants_to_initializers(self, min_size: int = 1) -> None:
        """Turn Constant nodes into initializers, except in the bodies of functions.

        Args:
            min_size: The fewest elements that a Constant must have.

        Example:
            >>> helper = example()
            >>> helper.convert_constants_to_initializers()
            >>> [tensor.name for tensor in helper.model.graph.initializer]
            ['w', 'k']
        """
        with _editing(self) as model:
            constants.convert_constants(model, min_size)

    def clear_metadata(self) -> None:
        """Remove doc strings and metadata. The model's own go only if they hold a path.

        Example:
            >>> helper = example()
            >>> helper.model.graph.node[0].doc_string = "net.py(12): forward"
            >>> helper.clear_metadata()
            >>> helper.model.graph.node[0].doc_string
            ''
        """
        with _editing(self) as model:
            metadata.clear_metadata(model)

    @staticmethod
    def fold_transpose_initializers(model: Any) -> None:
        """Fold each Transpose into the initializer that only it reads.

        Args:
            model: A model of onnx_ir, a ModelProto, a helper or a helper's `model`.

        Example:
            >>> helper = example()
            >>> helper.fold_transpose_initializers(helper)
            >>> "Transpose" in operators(helper)
            False
        """
        while not isinstance(model, ModelProto) and hasattr(model, "model"):
            model = model.model
        fold = transposes.fold_in_proto if isinstance(model, ModelProto) else transposes.fold_in_ir
        with collector_paused():
            fold(model)
