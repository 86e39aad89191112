"""Commands that outlast one tool call of the OpenAI Agents SDK, and that the model writes to."""

import asyncio
import itertools
from contextlib import suppress

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session.pty_types import (
    PTY_PROCESS_ID_MIN,
    PTY_PROCESSES_MAX,
    PtyExecUpdate,
    truncate_text_by_tokens,
)

from ._child import Capture
from ._errors import SandboxError, TimedOut
from ._process import MAX_OUTPUT, AsyncProcess


class Command:
    def __init__(self, process: AsyncProcess) -> None:
        self.process, self.unread = process, Capture(MAX_OUTPUT)
        self.status = asyncio.create_task(self._follow())

    async def _follow(self) -> int:
        async with self.process:
            async for chunk in self.process:
                self.unread.add(chunk.text.encode())
            try:
                return (await self.process.wait()).status
            except TimedOut as error:
                return error.result.status
            except SandboxError as error:
                self.unread.add(f"\n{error}".encode())
                return 125

    async def end(self) -> None:
        self.process.kill()
        await self.status


class Commands:
    def __init__(self) -> None:
        # Those that were looked at last come last.
        self._running: dict[int, Command] = {}
        self._numbers = itertools.count(PTY_PROCESS_ID_MIN)

    async def add(self, process: AsyncProcess) -> int:
        number = next(self._numbers)
        self._running[number] = Command(process)
        if len(self._running) > PTY_PROCESSES_MAX:
            await self._running.pop(next(iter(self._running))).end()
        return number

    async def update(self, number: int, text: str, seconds: float, max_tokens: int | None) -> PtyExecUpdate:
        """Writes `text`, and answers when the command has ended or after `seconds`."""
        if number not in self._running:
            raise PtySessionNotFoundError(session_id=number)
        command = self._running[number] = self._running.pop(number)
        try:
            # A command that has ended, or that reads nothing, still has its output and status to give.
            with suppress(BrokenPipeError, ValueError, asyncio.TimeoutError):
                await asyncio.wait_for(command.process.write(text), seconds)
            await asyncio.wait([command.status], timeout=seconds)
        except asyncio.CancelledError:
            command.process.kill()
            raise
        unread, command.unread = command.unread, Capture(MAX_OUTPUT)
        output, tokens = truncate_text_by_tokens(unread.content().decode(errors="replace"), max_tokens)
        if not command.status.done():
            return PtyExecUpdate(number, output.encode(), None, tokens)
        self._running.pop(number, None)
        return PtyExecUpdate(None, output.encode(), command.status.result(), tokens)

    async def end_all(self) -> None:
        while self._running:
            await self._running.popitem()[1].end()
