"""The sandbox for threads. `_sandbox_async.py` has the same methods."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from . import _calls as calls
from ._calls import MAX_BYTES, ApplyOptions, Options
from ._handle import POLL, Handle
from ._process import ExecOptions, Process
from ._records import Applied, Change, Event, Request, Result
from .policy import Text

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Sandbox(Handle):
    """Starts a sandbox, which lasts until it is closed or this program ends. Threads may share it.

    Inside a sandbox, it is a sub-agent of that one.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(options)
        with self._starting() as start:
            self._name = start.run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every process in it, and returns when its work has been put away."""
        self._stop()

    def exec(self, command: Sequence[Text], **options: Unpack[ExecOptions]) -> Result:
        """Runs a program with these arguments, and no shell."""
        return Process(self._live, command, options, has_pipe=False).wait()

    def shell(self, script: str, **options: Unpack[ExecOptions]) -> Result:
        """Runs a script with the sandbox's `sh`."""
        return self.exec(["sh", "-c", "--", script], **options)

    def spawn(self, command: Sequence[Text], **options: Unpack[ExecOptions]) -> Process:
        """Starts a program, to stream its input and output. Use it in a `with` block."""
        return Process(self._live, command, options, has_pipe=True)

    def read(self, path: Text, *, max_bytes: int = MAX_BYTES) -> bytes:
        """A file's content, if a command could read it."""
        return calls.read(self._live, path, max_bytes).run()

    def write(self, path: Text, data: str | bytes) -> None:
        """Replaces a file whole, if a command could. Makes the directories on the way."""
        calls.write(self._live, path, data).run()

    def upload(self, source: Text, target: Text) -> None:
        """Copies a file or a tree in, as `cp -r` does."""
        calls.upload(self._live, source, target).run()

    def download(self, source: Text, target: Text) -> None:
        """Copies a file or a tree out, as `cp -r` does."""
        calls.download(self._live, source, target).run()

    def grant(self, path: Text, *, read_only: bool = False) -> None:
        """Adds a directory of the host's."""
        calls.grant(self._live, path, read_only).run()

    def allow_host(self, host: str) -> None:
        """Adds `HOST[:PORT]` to what its proxy leads to."""
        calls.change_host(self._live, "allow", host).run()

    def deny_host(self, host: str) -> None:
        """Takes `HOST[:PORT]` from what its proxy leads to."""
        calls.change_host(self._live, "deny", host).run()

    def events(self, *, follow: bool = False) -> Iterator[Event]:
        """Its log from the start, and with `follow` until its end. It needs the option `events`."""
        for event in self._events(follow):
            if event is None:
                time.sleep(POLL)
            else:
                yield event

    def requests(self, *, follow: bool = False) -> Iterator[Request]:
        """What it and its sub-agents wait to be granted. With `follow`, each once, until it is closed."""
        seen: set[str] = set()
        while not self._is_closed:
            waiting = calls.requests(self.name).run()
            yield from (request for request in waiting if request["id"] not in seen)
            if not follow:
                return
            seen = {request["id"] for request in waiting}
            time.sleep(POLL)

    def approve(self, request: Request | str, *, read_only: bool = False, path: Text | None = None) -> None:
        """Grants a request. One that `must_be_named`, such as a key store, needs its `path` too."""
        calls.approve(request, path, read_only).run()

    def refuse(self, request: Request | str, why: str | None = None) -> None:
        """Refuses a request. The asker is told why."""
        calls.refuse(request, why).run()

    def diff(self, *paths: Text, max_bytes: int = MAX_BYTES) -> str:
        """Once it is closed: the work that was held back or rescued, as a patch."""
        return calls.diff(self.name, paths, max_bytes).run()

    def changes(self, *paths: Text) -> list[Change]:
        """As `diff`, with a row for each path."""
        return calls.changes(self.name, paths).run()

    def apply(self, *paths: Text, **options: Unpack[ApplyOptions]) -> Applied:
        """Once it is closed: merges its work into the host's files, or raises `Conflict` and changes none."""
        return calls.apply(self.name, paths, options).run()

    def undo(self) -> None:
        """Takes its last `apply` back."""
        calls.undo(self.name).run()

    def discard(self) -> None:
        """Once it is closed: deletes its work."""
        calls.discard(self.name).run()
