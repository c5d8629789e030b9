"""The hosts are optional, and each comes with an extra."""

import importlib


def require(extra: str, *hosts: str) -> None:
    """Imports the hosts. For one that is missing, the error says how to install it."""
    for host in hosts:
        try:
            importlib.import_module(host)
        except ModuleNotFoundError as error:
            if error.name != host:
                raise
            advice = f"install it with `pip install 'lowerkit[{extra}]'`"
            raise ModuleNotFoundError(f"{host} is missing; {advice}", name=host) from None
