"""What every hook is written with.

`install(host, patch)` first checks the host with the `require_` functions, and then plans its
changes in the `Patch`. If it raises, that hook alone declines, and the host is untouched.
"""

from lowerkit._hooks.contract.chain import Slot, attribute, entry
from lowerkit._hooks.contract.checks import (
    UnknownHostError,
    require_little_endian,
    require_mentions,
    require_no_other_functions,
    require_parameters,
)
from lowerkit._hooks.contract.fingerprint import require_fingerprint
from lowerkit._hooks.contract.patch import Patch, Stock, is_called_from
from lowerkit._hooks.contract.scope import Scope, export_lock, export_scope, setting, this_thread

__all__ = [
    "Patch",
    "Scope",
    "Slot",
    "Stock",
    "UnknownHostError",
    "attribute",
    "entry",
    "export_lock",
    "export_scope",
    "is_called_from",
    "require_fingerprint",
    "require_little_endian",
    "require_mentions",
    "require_no_other_functions",
    "require_parameters",
    "setting",
    "this_thread",
]
