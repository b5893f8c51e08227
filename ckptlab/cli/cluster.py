"""The Dask client that `--scheduler` asks for."""

import contextlib
from collections.abc import Iterator

from ckptlab.errors import CkptlabError

CONNECT_SECONDS = 5


def _require_listening(address: str) -> None:
    """Raise an OSError if nothing listens at a scheduler's address. Dask would keep trying for half a minute."""
    import socket
    from urllib.parse import urlsplit

    parts = urlsplit(address if "://" in address else f"tcp://{address}")
    if parts.scheme in ("tcp", "tls") and parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()


@contextlib.contextmanager
def client_at(address: str | None) -> Iterator[object]:
    """Connect for the length of a command. With no address there is no client."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise CkptlabError("--scheduler needs Dask. Run `pip install 'ckptlab[dask]'`.") from None
    try:
        _require_listening(address)
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CkptlabError(f"No Dask scheduler answers at {address} ({error}). Check the address.") from None
    with client:
        yield client
