"""`lowerkit edit`. The parser needs no onnx, so the work is imported only when it is run."""

import argparse
import os
import sys
from typing import Any, NamedTuple

import lowerkit
from lowerkit._cli import file_commands

_FLOATS = ("float16", "bfloat16", "float32")


class Flag(NamedTuple):
    """`names[0]` is the helper's method, spelled as an option."""

    names: tuple[str, ...]
    help: str
    nargs: int | str = 0
    metavar: str | tuple[str, ...] | None = None


FLAGS = (
    Flag(
        ("--update-edges", "--rename"),
        "rename values, all at once",
        "+",
        "OLD=NEW",
    ),
    Flag(("--unroll-function", "--unroll"), "inline every call of a function", 1, "NAME"),
    Flag(
        ("--remove-function",),
        "remove the nodes whose type contains NAME; then two optional indices, of the input and "
        "the output to join (0 0)",
        "+",
        ("NAME", "INDEX"),
    ),
    Flag(("--remove-dropout-layer", "--remove-dropout"), "remove dropouts that have no effect"),
    Flag(("--remove-lm-head-layer", "--remove-lm-head"), "return hidden states, not logits"),
    Flag(("--add-initializer",), "add the array in a .npy file", 2, ("NAME", "FILE")),
    Flag(
        ("--convert-constants-to-initializers", "--constants-to-initializers"),
        "turn Constant nodes of at least MIN_SIZE elements (1) into initializers",
        "?",
        "MIN_SIZE",
    ),
    Flag(("--clear-metadata",), "remove stack traces, local paths, doc strings and metadata"),
    Flag(
        ("--fold-transpose-initializers", "--fold-transposes"),
        "fold each Transpose into the initializer that only it reads",
    ),
    Flag(
        ("--keep-outputs", "--outputs"),
        "cut the model at these values, and drop all that they do not need",
        "+",
        "NAME",
    ),
    Flag(
        ("--convert-precision", "--to"),
        f"convert the weights and the arithmetic to {', '.join(_FLOATS[:-1])} or {_FLOATS[-1]}",
        1,
        "TYPE",
    ),
)


def _arguments(method: str, words: list[str]) -> list[Any]:
    if method == "update_edges":
        pairs = [word.partition("=") for word in words]
        if not all(old and new for old, _, new in pairs):
            raise ValueError("expected OLD=NEW")
        if len({old for old, _, _ in pairs}) < len(pairs):
            raise ValueError("a value is renamed twice")
        return [{old: new for old, _, new in pairs}]
    if method == "remove_function":
        if len(words) not in (1, 3):
            raise ValueError("expected a name alone, or a name and two indices")
        return [words[0], *map(int, words[1:] or ("0", "0"))]
    if method == "convert_constants_to_initializers":
        return [int(words[0]) if words else 1]
    if method == "convert_precision" and words[0] not in _FLOATS:
        raise ValueError(f"{words[0]!r} is none of {', '.join(_FLOATS)}")
    return [words] if method == "keep_outputs" else words


class _Enqueue(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        method = self.option_strings[0].removeprefix("--").replace("-", "_")
        words = [values] if isinstance(values, str) else list(values or ())
        # A second --outputs could only choose among the first one's names, so it adds to them.
        if method == "keep_outputs" and options.edits and options.edits[-1][0] == method:
            words = options.edits.pop()[1][0] + words
        try:
            options.edits = [*options.edits, (method, _arguments(method, words))]
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def _is_standard_output(path: str) -> bool:
    try:
        return path != os.devnull and os.path.samestat(os.stat(path), os.fstat(1))
    except OSError:
        return False


def _edit(options: argparse.Namespace) -> int:
    conversions = [given for method, given in options.edits if method == "convert_precision"]
    if not conversions and (options.convert_io or options.keep):
        options.parser.error("--convert-io and --keep need --to")
    for arguments in conversions:
        arguments += options.convert_io, options.keep
    if options.no_progress:
        lowerkit.set_progress(False)
    from lowerkit.onnx._editor.edits import batch

    lines = batch.edit_file(options.source, options.target, options.edits, options.external)
    # The model itself may have gone to standard output.
    file_commands.show(lines, sys.stderr if _is_standard_output(options.target) else sys.stdout)
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "edit",
        help="edit an ONNX model of any size",
        usage="lowerkit edit IN OUT [EDITS] [--external-data | --embedded]",
        description="Edits an ONNX model without loading its weights.",
        allow_abbrev=False,
    )
    parser.add_argument("source", metavar="IN", help="the model to read")
    parser.add_argument("target", metavar="OUT", help="the model to write; may be IN")
    edits = parser.add_argument_group("edits, applied in the order given")
    for names, text, nargs, metavar in FLAGS:
        edits.add_argument(
            *names,
            action=_Enqueue,
            dest="edits",
            default=[],
            nargs=nargs,
            metavar=metavar,
            help=text,
        )
    conversion = parser.add_argument_group("with --to")
    conversion.add_argument(
        "--convert-io", action="store_true", help="give the inputs and outputs the new type too"
    )
    conversion.add_argument(
        "--keep",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="leave the types of these operators or nodes as they are",
    )
    layout = parser.add_argument_group(
        "layout, by default that of IN"
    ).add_mutually_exclusive_group()
    for names, value, text in (
        (("--external-data",), True, "put the weights in one data file, by default OUT.data"),
        (("--embedded", "--no-external-data"), False, "put the weights in OUT"),
    ):
        layout.add_argument(*names, dest="external", action="store_const", const=value, help=text)
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")
    parser.set_defaults(handle=file_commands.handler("edit", _edit), parser=parser)
