"""The sandbox for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from . import _calls as calls
from ._calls import MAX_BYTES, ApplyOptions, Options
from ._handle import POLL, Handle
from ._process import AsyncProcess, ExecOptions
from ._records import Applied, Change, Event, Request, Result
from .policy import Text

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncSandbox(Handle):
    """As `Sandbox`, which describes the methods. `async with` starts it. Cancelling a call ends its command."""

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(options)

    async def start(self) -> Self:
        if self._name is None:
            with self._starting() as start:
                self._name = await start.run_async()
        return self

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        # In a thread, where it goes on even if the task that closes is being cancelled.
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._stop))

    async def exec(self, command: Sequence[Text], **options: Unpack[ExecOptions]) -> Result:
        return await AsyncProcess(self._live, command, options, has_pipe=False).wait()

    async def shell(self, script: str, **options: Unpack[ExecOptions]) -> Result:
        return await self.exec(["sh", "-c", "--", script], **options)

    def spawn(self, command: Sequence[Text], **options: Unpack[ExecOptions]) -> AsyncProcess:
        return AsyncProcess(self._live, command, options, has_pipe=True)

    async def read(self, path: Text, *, max_bytes: int = MAX_BYTES) -> bytes:
        return await calls.read(self._live, path, max_bytes).run_async()

    async def write(self, path: Text, data: str | bytes) -> None:
        await calls.write(self._live, path, data).run_async()

    async def upload(self, source: Text, target: Text) -> None:
        await calls.upload(self._live, source, target).run_async()

    async def download(self, source: Text, target: Text) -> None:
        await calls.download(self._live, source, target).run_async()

    async def grant(self, path: Text, *, read_only: bool = False) -> None:
        await calls.grant(self._live, path, read_only).run_async()

    async def allow_host(self, host: str) -> None:
        await calls.change_host(self._live, "allow", host).run_async()

    async def deny_host(self, host: str) -> None:
        await calls.change_host(self._live, "deny", host).run_async()

    async def events(self, *, follow: bool = False) -> AsyncIterator[Event]:
        for event in self._events(follow):
            if event is None:
                await asyncio.sleep(POLL)
            else:
                yield event

    async def requests(self, *, follow: bool = False) -> AsyncIterator[Request]:
        seen: set[str] = set()
        while not self._is_closed:
            waiting = await calls.requests(self.name).run_async()
            for request in waiting:
                if request["id"] not in seen:
                    yield request
            if not follow:
                return
            seen = {request["id"] for request in waiting}
            await asyncio.sleep(POLL)

    async def approve(
        self, request: Request | str, *, read_only: bool = False, path: Text | None = None
    ) -> None:
        await calls.approve(request, path, read_only).run_async()

    async def refuse(self, request: Request | str, why: str | None = None) -> None:
        await calls.refuse(request, why).run_async()

    async def diff(self, *paths: Text, max_bytes: int = MAX_BYTES) -> str:
        return await calls.diff(self.name, paths, max_bytes).run_async()

    async def changes(self, *paths: Text) -> list[Change]:
        return await calls.changes(self.name, paths).run_async()

    async def apply(self, *paths: Text, **options: Unpack[ApplyOptions]) -> Applied:
        return await calls.apply(self.name, paths, options).run_async()

    async def undo(self) -> None:
        await calls.undo(self.name).run_async()

    async def discard(self) -> None:
        await calls.discard(self.name).run_async()
