"""A command that runs in a sandbox."""

from __future__ import annotations

import codecs
import json
import math
import os
import shlex
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypedDict

from ._child import Capture, Child, anonymous_file, until_ready
from ._errors import CommandFailed, NotRunning, TimedOut, failure
from ._records import Chunk, Result, Stream
from .policy import Text

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_OUTPUT = 16 << 20
STREAMS: tuple[Stream, ...] = ("stdout", "stderr")


class ExecOptions(TypedDict, total=False):
    input: str | bytes | None
    cwd: Text | None
    """As the sandbox sees it, relative to its working directory."""
    env: Mapping[str, str] | None
    timeout: float | None
    """In seconds. Then the command and all that it has started are ended, and `TimedOut` is raised."""
    check: bool
    """Raise `CommandFailed` unless the status is 0."""
    max_output: int
    """How many bytes of each stream to keep. The default is 16 MiB."""


def duration(seconds: float) -> str:
    if not 0 < seconds < math.inf:
        raise ValueError(f"a duration must be a positive number of seconds: {seconds}")
    return f"{math.ceil(seconds * 1000)}ms"


def encode(data: str | bytes) -> bytes:
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def assignments(env: Mapping[str, str]) -> bytes:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"not a possible name and value of a variable: {name!r}")
    return b"".join(os.fsencode(f"{name}={value}\0") for name, value in env.items())


class _Running:
    def __init__(
        self, sandbox: str, command: Sequence[Text], options: ExecOptions, *, has_pipe: bool
    ) -> None:
        if isinstance(command, str | bytes):
            raise TypeError("a command is a list of arguments; for a script, use shell()")
        if unknown := options.keys() - ExecOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._command, self._options = [os.fsdecode(word) for word in command], options
        self._kept = {stream: Capture(options.get("max_output", MAX_OUTPUT)) for stream in STREAMS}
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in STREAMS}
        self._was_killed, self._summary = False, b""
        flags = []
        if (cwd := options.get("cwd")) is not None:
            flags.append(f"--cwd={os.fsdecode(cwd)}")
        if (timeout := options.get("timeout")) is not None:
            flags.append(f"--timeout={duration(timeout)}")
        given = options.get("input")
        stdin = None if given is None and has_pipe else encode(given or b"")
        with ExitStack() as on_failure, ExitStack() as always:
            self._report = on_failure.enter_context(anonymous_file())
            files = {"--report": self._report}
            if env := options.get("env"):
                files["--env-from"] = always.enter_context(anonymous_file(assignments(env)))
            flags += [f"{flag}=/dev/fd/{file.fileno()}" for flag, file in files.items()]
            self._child = Child(["exec", sandbox, *flags, "--", *self._command], stdin, list(files.values()))
            on_failure.pop_all()

    def send_signal(self, number: int) -> None:
        """The command gets it as it would from a shell."""
        self._child.process.send_signal(number)

    def kill(self) -> None:
        """Ends the command and all that it has started. Another thread or task may be reading meanwhile."""
        self._was_killed = True
        self._child.process.kill()

    def close_stdin(self) -> None:
        if self._child.process.stdin:
            self._child.process.stdin.close()

    def close(self) -> None:
        """Kills it if it still runs, and frees its descriptors."""
        self._was_killed |= bool(self._child.open)
        self._child.close()
        if not self._report.closed:
            with self._report:
                self._summary = self._report.read()

    def _stdin(self) -> int:
        if not self._child.process.stdin:
            raise ValueError("this command was given its `input` at the start")
        return self._child.process.stdin.fileno()

    def _chunk(self, received: tuple[Stream, bytes] | None) -> Iterator[Chunk]:
        if received:
            stream, data = received
            text = self._decoders[stream].decode(data, final=not data)
            if data or text:
                yield Chunk(stream, data, text)

    def _keep(self, received: tuple[Stream, bytes] | None) -> None:
        if received:
            self._kept[received[0]].add(received[1])

    def _result(self) -> Result:
        try:
            report = json.loads(self._summary)
        except ValueError:
            ending = "abandoned" if self._child.process.returncode < 0 or self._was_killed else "failed"
            report = {"ending": ending, "status": None, "signal": 9, "seconds": 0.0}
        # Only then is the error certain to be the runner's, and not a line of the command's.
        if report["ending"] == "failed":
            raise failure(self._child.process.returncode, self._child.last_errors)
        if report["ending"] == "broken":
            raise NotRunning(f"the command was killed: {report['reason']}")
        result = Result(
            status=report["status"] if report["signal"] is None else 128 + report["signal"],
            signal=report["signal"],
            ending=report["ending"],
            stdout_bytes=self._kept["stdout"].content(),
            stderr_bytes=self._kept["stderr"].content(),
            truncated=any(kept.dropped for kept in self._kept.values()),
            seconds=report["seconds"],
        )
        error: TimedOut | CommandFailed
        if result.ending == "timed-out":
            error = TimedOut(f"{self._title()} timed out after {self._options.get('timeout')} seconds")
        elif result.status and self._options.get("check"):
            error = CommandFailed(
                f"{self._title()} ended with status {result.status}\n{result.stderr[-2000:]}"
            )
        else:
            return result
        error.result = result
        raise error

    def _title(self) -> str:
        return f"`{shlex.join(self._command)[:200]}`"


class Process(_Running):
    """Iterate over it for its output as that comes. Leaving its `with` block kills it if it still runs."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Chunk]:
        while self._child.open:
            yield from self._chunk(self._child.receive())

    def write(self, data: str | bytes) -> None:
        """Waits while the command does not read, which it may not do until its output is read."""
        left = memoryview(encode(data))
        while left:
            left = left[os.write(self._stdin(), left) :]

    def wait(self) -> Result:
        """Closes its input, and waits for its end. The result has the output that was not iterated over."""
        with self:
            self.close_stdin()
            while self._child.open:
                self._keep(self._child.receive())
        return self._result()


class AsyncProcess(_Running):
    """As `Process`. One task may write while another reads."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while self._child.open:
            for chunk in self._chunk(await self._child.receive_async()):
                yield chunk

    async def write(self, data: str | bytes) -> None:
        os.set_blocking(self._stdin(), False)
        left = memoryview(encode(data))
        while left:
            try:
                left = left[os.write(self._stdin(), left) :]
            except BlockingIOError:
                # A copy, because the reading task closes the pipe when the command ends.
                copy = os.dup(self._stdin())
                try:
                    await until_ready(copy, writable=True)
                finally:
                    os.close(copy)

    async def wait(self) -> Result:
        """As `Process.wait`. Cancelling it ends the command."""
        async with self:
            self.close_stdin()
            while self._child.open:
                self._keep(await self._child.receive_async())
        return self._result()
