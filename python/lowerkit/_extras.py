"""The hosts are optional, and each comes with an extra."""

import importlib


def advice(extra: str, host: str) -> str:
    return f"{host} is missing; install it with `pip install 'lowerkit[{extra}]'`"


def require(extra: str, *hosts: str) -> None:
    """Imports the hosts. For one that is missing, the error says how to install it."""
    for host in hosts:
        try:
            importlib.import_module(host)
        except ModuleNotFoundError as error:
            if error.name != host:
                raise
            raise ModuleNotFoundError(advice(extra, host), name=host) from None
