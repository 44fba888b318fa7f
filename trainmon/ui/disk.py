"""Reads the run directory beside the event loop, and answers 503 while that hangs."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar, get_args

from fastapi import HTTPException

from trainmon.server.reader import Reader

# Each has a queue of its own, so that a long history holds up neither a scrape nor a button.
Purpose = Literal["metrics", "table", "status", "history"]

T = TypeVar("T")


class Disk:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._readers = {purpose: Reader() for purpose in get_args(Purpose)}

    async def read(self, purpose: Purpose, work: Callable[[], T]) -> T:
        try:
            return await self._readers[purpose].read_now(work)
        except TimeoutError:
            raise HTTPException(503, f"the run directory {self._path} does not answer") from None

    async def close(self) -> None:
        await asyncio.gather(*(reader.close() for reader in self._readers.values()))
