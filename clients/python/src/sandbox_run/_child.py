"""One process of the binary. Only waiting for it differs between threads and asyncio."""

import asyncio
import os
import select
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from ._binary import binary
from ._errors import SandboxError
from ._records import Stream

CHUNK = 1 << 16


def anonymous_file(content: bytes = b"") -> IO[bytes]:
    """Unlike a pipe it needs no feeding, and unlike an argument it does not show to other users."""
    # A Python that was built for an old glibc lacks the first.
    file = (
        open(os.memfd_create("sandbox-run"), "w+b")
        if hasattr(os, "memfd_create")
        else tempfile.TemporaryFile()
    )
    file.write(content)
    file.seek(0)
    return file


async def until_ready(fd: int, *, writable: bool = False) -> None:
    loop = asyncio.get_running_loop()
    add, remove = (loop.add_writer, loop.remove_writer) if writable else (loop.add_reader, loop.remove_reader)
    ready = asyncio.Event()
    add(fd, ready.set)
    try:
        await ready.wait()
    finally:
        remove(fd)


class Child:
    def __init__(
        self, arguments: Sequence[str], stdin: bytes | None, files: Sequence[IO[bytes]] = ()
    ) -> None:
        """With `stdin` None, that is a pipe."""
        with ExitStack() as stack:
            given = subprocess.PIPE if stdin is None else stack.enter_context(anonymous_file(stdin))
            try:
                # In a session of its own it finds no terminal, and Ctrl-C is this program's to handle.
                self.process = subprocess.Popen(
                    [binary(), "--json-errors", "--quiet", *arguments],
                    bufsize=0,
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[file.fileno() for file in files],
                    start_new_session=True,
                )
            except OSError as cause:
                raise SandboxError(f"cannot run {binary()}: {cause.strerror}", errno=cause.errno) from cause
        assert self.process.stdout and self.process.stderr
        self.open: dict[int, Stream] = {
            self.process.stdout.fileno(): "stdout",
            self.process.stderr.fileno(): "stderr",
        }
        self.last_errors = b""
        self.readiness = select.epoll()
        for fd in self.open:
            self.readiness.register(fd, select.EPOLLIN)

    def receive(self, timeout: float | None = None) -> tuple[Stream, bytes] | None:
        """The next piece of output, which is empty at a stream's end. None if there is none by then."""
        for fd, _ in self.readiness.poll(timeout, 1):
            stream, data = self.open[fd], os.read(fd, CHUNK)
            if not data:
                self.readiness.unregister(fd)
                del self.open[fd]
            elif stream == "stderr":
                self.last_errors = (self.last_errors + data)[-4 * CHUNK :]
            return stream, data
        return None

    async def receive_async(self) -> tuple[Stream, bytes] | None:
        # It always yields to the loop, so that a flood of output starves no other task.
        await until_ready(self.readiness.fileno())
        return self.receive(0)

    def close(self) -> int:
        """Kills it unless its output has ended, and returns its status. The death of `exec` ends its command."""
        if self.open:
            self.process.kill()
            self.open.clear()
        self.readiness.close()
        with self.process:
            return self.process.wait()


class Capture:
    """The start of a stream."""

    def __init__(self, limit: int) -> None:
        if limit < 0:
            raise ValueError(f"a size cannot be negative: {limit}")
        self.limit, self.dropped, self.kept = limit, 0, bytearray()

    def add(self, data: bytes) -> None:
        room = self.limit - len(self.kept)
        self.kept += data[:room]
        self.dropped += max(0, len(data) - room)

    def content(self) -> bytes:
        mark = f"\n[sandbox-run: {self.dropped} more bytes were cut]\n".encode() if self.dropped else b""
        return b"".join([self.kept, mark])
