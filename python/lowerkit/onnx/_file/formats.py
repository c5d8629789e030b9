"""Tells ONNX's formats apart from each other and from other files, and parses those in text."""

import io
import os
import re
import warnings

from onnx import ModelProto, serialization

BINARY = "protobuf"
TEXT_FORMATS = ("json", "textproto", "onnxtxt")
# onnx's parser of its own text format recurses in C++, with no limit of its own.
DEEPEST_BRACKETS = 200
# So much of a file's start tells what it is.
HEAD_BYTES = 512
# The tag of `ir_version`, with which every writer starts a binary model. No text starts with it.
BINARY_START = b"\x08"

_UNPACK = "unpack it first"
_EXPORT = "export the model to ONNX first"
_ORIGINAL = "use the .onnx file that it was made from"
# What a file is, what to do about it, how it starts, and its extensions.
_OTHER_FORMATS = (
    ("a Git LFS pointer", "fetch it with `git lfs pull`", rb"version https://git-lfs", ""),
    ("compressed with gzip", _UNPACK, rb"\x1f\x8b", ".gz .gzip .tgz"),
    ("compressed with bzip2", _UNPACK, rb"BZh[1-9]1AY&SY", ".bz2"),
    ("compressed with xz", _UNPACK, rb"\xfd7zXZ\0", ".xz"),
    ("compressed with LZMA", _UNPACK, rb"\x5d\0\0..\xff{8}", ".lzma"),
    ("compressed with zstd", _UNPACK, rb"\x28\xb5\x2f\xfd", ".zst .zstd"),
    ("compressed with LZ4", _UNPACK, rb"\x04\x22\x4d\x18", ".lz4"),
    ("compressed with Brotli", _UNPACK, None, ".br"),
    ("a compressed 7z archive", _UNPACK, rb"7z\xbc\xaf\x27\x1c", ".7z"),
    ("a compressed RAR archive", _UNPACK, rb"Rar!\x1a\x07", ".rar"),
    ("a tar archive", _UNPACK, rb"[^\x08].{256}ustar", ".tar"),
    (
        "a PyTorch checkpoint or another compressed zip archive",
        f"unpack it, or {_EXPORT}",
        rb"PK\x03\x04",
        "",
    ),
    ("a compressed zip archive", _UNPACK, None, ".zip"),
    (
        "a PyTorch checkpoint or another pickle",
        _EXPORT,
        rb"\x80[\x02-\x05]",
        ".pt .pth .pt2 .ckpt .pkl",
    ),
    ("a safetensors file", "it holds weights but no graph", rb'.{4}\0{4}\{"', ".safetensors"),
    ("a NumPy file", "it holds arrays but no graph", rb"\x93NUMPY", ".npy .npz"),
    ("in onnxruntime's ORT format", _ORIGINAL, rb"..\0\0ORTM", ".ort"),
    ("a TensorRT engine", _ORIGINAL, None, ".engine .plan .trt"),
    ("an ExecuTorch program", _EXPORT, rb"..\0\0ET\d\d", ".pte"),
    ("a TensorFlow Lite model", _EXPORT, rb"..\0\0TFL3", ".tflite"),
    ("a GGUF model", _EXPORT, rb"GGUF", ".gguf"),
    ("a Keras or HDF5 file", _EXPORT, rb"\x89HDF", ".h5 .hdf5 .keras"),
    ("a Core ML model", _EXPORT, None, ".mlmodel .mlpackage"),
    ("YAML or XML", _EXPORT, None, ".yaml .yml .xml"),
)


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def format_of(path: str) -> str:
    """The one of ONNX's formats that this name stands for."""
    return str(serialization.registry.get_format_from_file_extension(_extension(path)) or BINARY)


def other_format_in(head: bytes) -> str | None:
    """What a file that starts in this way is, and what to do, if it is known to be no ONNX."""
    for what, advice, start, _ in _OTHER_FORMATS:
        if start and re.match(start, head, re.DOTALL):
            return f"{what}; {advice}"
    return None


def other_format_named(path: str) -> str | None:
    """What the name says that the file is, if that is no format of ONNX."""
    extension = _extension(path)
    return next((row[0] for row in _OTHER_FORMATS if extension in row[3].split()), None)


def may_be_text(head: bytes) -> bool:
    """Whether a model in one of the text formats could start in this way."""
    has_field = re.search(rb'\b(ir_version|irVersion|graph)"?\s*[:{]', head)
    return bool(has_field) and not re.search(rb"[\0-\x08]", head)


def _check_brackets(text: str) -> None:
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*+"?|#.*|([{(\[])|([})\]])', text):
        depth = max(depth + bool(token[1]) - bool(token[2]), 0)
        if depth > DEEPEST_BRACKETS:
            raise ValueError(f"brackets are nested more than {DEEPEST_BRACKETS} deep")


def parse(content: bytes, file_format: str) -> ModelProto:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not UTF-8 text ({error.reason} at byte {error.start:,}); save it as UTF-8"
        ) from None
    _check_brackets(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # that the format is experimental
            return serialization.registry.get(file_format).deserialize_proto(text, ModelProto())
    except Exception as error:  # each parser has types of its own
        detail = error.args[0] if len(error.args) == 1 else error
        words = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
        raise ValueError(
            f"it is not valid {file_format}: {' '.join(words[:300].split())}"
        ) from None
