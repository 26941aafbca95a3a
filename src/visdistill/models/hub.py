"""When the Hugging Face hub may be asked, and how long to wait for it."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, get_session
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from visdistill.faults import causes

_SILENT_SECONDS = 30

# Otherwise transformers asks a bot on the hub to convert any model that has no safetensors file.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")


@contextmanager
def _switched_on(name: str) -> Iterator[None]:
    """The library reads its environment once, at import, and these constants at every request."""
    before = getattr(constants, name)
    setattr(constants, name, True)
    try:
        yield
    finally:
        setattr(constants, name, before)


@contextmanager
def offline() -> Iterator[None]:
    """No library reaches the hub in this block, whatever a model's configuration names."""
    with _switched_on("HF_HUB_OFFLINE"):
        yield


@contextmanager
def hub_or_cache() -> Iterator[None]:
    """Around a download. If the hub does not answer, only what was downloaded before is used.

    Left to itself, the library would try each file seven times, for up to a minute a time.
    """
    with _switched_on("HF_HUB_DISABLE_TELEMETRY"):
        if constants.HF_HUB_OFFLINE or (silence := _unreachable()) is None:
            yield
            return
        try:
            with offline():
                yield
        except Exception as error:
            if any(isinstance(c, LocalEntryNotFoundError | OfflineModeIsEnabled) for c in causes(error)):
                raise ConnectionError(f"{constants.ENDPOINT} cannot be reached ({silence}).") from error
            raise


@contextmanager
def impatient() -> Iterator[None]:
    """Around a download by `torch.hub`, which sets no time limit of its own."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(before or _SILENT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def _unreachable() -> str | None:
    try:
        get_session().head(constants.ENDPOINT, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # The HTTP library differs between the hub library's versions.
        return str(error) or type(error).__name__
    return None
