"""Shows each ONNX export and save to the checkers."""

from types import ModuleType
from typing import Any

from lowerkit._hooks.contract import Patch, Stock
from lowerkit._hooks.contract.entry_points import watch
from lowerkit._verify import outputs
from lowerkit._verify.exports import Export

_MODEL = "model.onnx"
# In stock's repeat, these options would leave a second set of reports among the user's.
_REPORTS = ("report", "profile", "dump_exported_program", "verify")


def _export(
    stock: Stock, model: Any, args: Any = (), f: Any = None, *a: Any, **k: Any
) -> Export | None:
    def export(destination: Any, is_real: bool) -> Any:
        options = k if is_real else {name: k[name] for name in k if name not in _REPORTS}
        return stock(model, args, destination, *a, **options)

    if f is not None:
        call = outputs.written(f, _MODEL, export)
    else:
        call = outputs.returned(
            lambda is_real: export(None, is_real),
            lambda program, folder: program.save(folder / _MODEL),
        )
    return call and Export("ONNX", "export", model, args, k.get("kwargs") or {}, call)


def _save(stock: Stock, self: Any, destination: Any, **options: Any) -> Export | None:
    call = outputs.written(destination, _MODEL, lambda to, _: stock(self, to, **options))
    program = self.exported_program
    args, kwargs = getattr(program, "example_inputs", None) or ((), {})
    return call and Export("ONNX", "save", program, args, kwargs, call)


def install(host: ModuleType, patch: Patch) -> None:
    watch(patch, host, "export", _export)
    watch(patch, host.utils, "export", _export)
    watch(patch, host.ONNXProgram, "save", _save)
