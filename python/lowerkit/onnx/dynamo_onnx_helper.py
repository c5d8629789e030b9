"""onnxruntime's DynamoOnnxHelper, with edits that keep a model valid and take linear time."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from lowerkit import _extras

_extras.require("onnx-edit", "onnx")

from onnx import ModelProto, TensorProto

from lowerkit._collector import collector_paused
from lowerkit.onnx._editor.edits import (
    constants,
    initializers,
    inlining,
    metadata,
    removal,
    renaming,
    transposes,
)
from lowerkit.onnx._editor.edits.calls import NoMatchError
from lowerkit.onnx._editor.model_view import ModelView, forget_caches
from lowerkit.onnx._editor.storage import loading, saving, weights

__all__ = ["DynamoOnnxHelper"]

_ADDER = "_initializer_adder"


@contextlib.contextmanager
def _editing(helper: "DynamoOnnxHelper") -> Iterator[ModelProto]:
    # Not a method: the hook lends our public methods to onnxruntime's own class.
    try:
        with collector_paused():
            yield helper.model.model
    except NoMatchError as error:
        warnings.warn(f"nothing was changed: {error}", stacklevel=4)
    finally:
        forget_caches(helper.model)
        vars(helper).pop(_ADDER, None)


class DynamoOnnxHelper:
    """Edits `helper.model.model` in place. An edit that is refused changes nothing."""

    def __init__(self, model: ModelProto) -> None:
        self.model = ModelView(model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Self:
        """Open a model, and leave its weights on disk. Other arguments go to the constructor."""
        model, origin = loading.load(os.fsdecode(path))
        helper = cls(model, *args, **kwargs)
        helper.model.origin = origin
        return helper

    def save(self, path: str | os.PathLike[str], external_data: bool | None = None) -> None:
        """Write the model, which may replace the one that was loaded.

        The weights go to a data file if `external_data` is true, into the model's file if it is
        false, and by default where they were.
        """
        origin = vars(self.model).get("origin")
        saving.save(self.model.model, origin, os.fsdecode(path), external_data)

    def load_weights(self) -> None:
        """Read all weights into the model, for code that needs a complete ModelProto."""
        weights.load_all(self.model.model)

    def update_edges(self, edge_mapping: Mapping[str, str]) -> None:
        """Rename values, all at once. An inner value that has one of the new names gives way."""
        with _editing(self) as model:
            renaming.rename(model, edge_mapping)

    def unroll_function(self, func_name: str) -> None:
        """Replace every call of the function with its body, and remove the function.

        If the main graph calls it just once, that call's values take the parameters' names.
        """
        with _editing(self) as model:
            inlining.unroll(model, func_name)

    def remove_function(self, func_name: str, input_id: int, output_id: int) -> None:
        """Remove each node whose type contains `func_name`, and join an input to an output."""
        with _editing(self) as model:
            if kept := removal.remove_function(model, func_name, input_id, output_id).kept:
                warnings.warn(
                    f"kept {kept} of the nodes that match {func_name!r}: "
                    "another of their outputs is in use",
                    stacklevel=2,
                )

    def remove_dropout_layer(self) -> None:
        """Remove each dropout that has no effect. One that trains, or whose mask is read, stays."""
        with _editing(self) as model:
            removal.remove_dropout(model)

    def remove_lm_head_layer(self) -> None:
        """Return the hidden states in place of the logits."""
        self.remove_function(*removal.LM_HEAD)

    def add_initializer(
        self, name: str, data_type: int, dims: Sequence[int], vals: Any, raw: bool = True
    ) -> TensorProto:
        """Add an initializer from an array, a torch tensor, a list or raw bytes."""
        tensor = initializers.make_tensor(name, data_type, dims, vals, raw)
        vars(self).setdefault(_ADDER, initializers.Adder()).add(self.model.model, tensor)
        forget_caches(self.model)
        return tensor

    def convert_constants_to_initializers(self, min_size: int = 1) -> None:
        """Turn each Constant with at least `min_size` elements into an initializer."""
        with _editing(self) as model:
            constants.convert_constants(model, min_size)

    def clear_metadata(self) -> None:
        """Remove doc strings and metadata. The model's own go only if they hold a path."""
        with _editing(self) as model:
            metadata.clear_metadata(model)

    @staticmethod
    def fold_transpose_initializers(model: Any) -> None:
        """Fold each Transpose into the initializer that only it reads.

        Takes a model of onnx_ir, a ModelProto, a helper or its `model`.
        """
        while not isinstance(model, ModelProto) and hasattr(model, "model"):
            model = model.model
        fold = transposes.fold_in_proto if isinstance(model, ModelProto) else transposes.fold_in_ir
        with collector_paused():
            fold(model)
