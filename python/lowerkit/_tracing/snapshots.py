"""What the tracer keeps of each node's tensor: a detached copy, and a description."""

from collections.abc import Callable
from typing import Any

import torch

from lowerkit._tracing.fakes import FakeMaker
from lowerkit._tracing.keys import key_writer
from lowerkit._tracing.premises import Premises
from lowerkit._tracing.sizes import SizeTable, proxy_mode

_detach = torch.ops.aten.detach.default._op


class Snapshots:
    """One export's table."""

    def __init__(self) -> None:
        self._makers: dict[Any, FakeMaker] = {}
        self._premises: dict[Any, Premises] = {}
        self._key_of = key_writer()
        self._descriptions: dict[tuple[Any, ...], Any] = {}

    def detached(self, fake: Any, sizes: SizeTable) -> torch.Tensor:
        mode = fake.fake_mode
        if mode not in self._makers:
            self._makers[mode] = FakeMaker(mode, sizes)
        with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
            return self._makers[mode].wrap(_detach(fake), fake.fake_device)

    def description(self, fake: Any, describe: Callable[[Any], Any], sizes: SizeTable) -> Any:
        """To find the memory format, torch multiplies and compares all sizes and strides."""
        layout, operands = self._key_of(fake, None, None)
        if layout is None or fake.is_quantized or proxy_mode() is not None:
            return describe(fake)
        if (mode := fake.fake_mode) not in self._premises:
            self._premises[mode] = Premises(mode.shape_env, sizes)
        key = layout, self._premises[mode].of(layout, operands)
        known = self._descriptions.get(key)
        if known is None:
            known = self._descriptions[key] = describe(fake)
        fake.numel()  # as stock would, which a tensor remembers
        return described_like(known, fake)


def described_like(known: Any, fake: torch.Tensor) -> Any:
    """The `TensorMetadata` of a tensor, from that of another with equal sizes."""
    _, dtype, requires_grad, _, memory_format, is_quantized, _ = known
    return type(known)(
        fake.shape, dtype, requires_grad, fake.stride(), memory_format, is_quantized, {}
    )
