"""Fetches a result that may have died with its worker."""

import asyncio
from typing import Any


def fetched(client: Any, future: Any, seconds: float) -> Any:
    """As `future.result`, which prints a traceback if it times out and the future is then released.

    A client's gathers share one request. Cancelled before it starts, that would fail every later one, so a time-out
    leaves it running until the future is released.
    """

    async def gather() -> Any:
        return await asyncio.shield(client.gather([future], errors="skip", asynchronous=True))

    results = client.sync(gather, callback_timeout=seconds)
    return results[0] if results else future.result(seconds)
