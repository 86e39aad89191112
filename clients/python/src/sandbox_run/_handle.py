"""What a sandbox holds on this side: its name, and its log."""

import json
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from . import _calls as calls
from ._binary import is_inside
from ._errors import NotRunning, SandboxError
from ._records import Event

# How often what is followed is looked at, in seconds.
POLL = 0.1


class Handle:
    def __init__(self, options: calls.Options) -> None:
        self._options = options
        self._name: str | None = None
        self._is_closed = False
        # A descriptor of the log, and where this sandbox's lines start in it.
        self._log: tuple[int, int] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name or 'not started'}{', closed' * self._is_closed}>"

    @property
    def name(self) -> str:
        """What the command line calls it, as in `sandbox-run exec NAME -- bash`."""
        if self._name is None:
            raise NotRunning("the sandbox has not been started", remedy="use `async with`, or await start()")
        return self._name

    @property
    def _live(self) -> str:
        # Another sandbox may have taken the name since.
        if self._is_closed:
            raise NotRunning(f"{self.name} is closed")
        return self.name

    def _stop(self) -> None:
        if self._name is not None and not self._is_closed:
            calls.stop(self._name)
            self._is_closed = True

    @contextmanager
    def _starting(self) -> Iterator[calls.Call[str]]:
        events = self._options.get("events", False)
        if events is False:
            yield calls.start(self._options, None)
        elif events is True:
            # Removed once the logger has it open, so that a killed program leaves no file.
            with tempfile.NamedTemporaryFile(prefix=".sandbox-run-events-") as file:
                yield calls.start(self._options, os.path.realpath(file.name))
                self._follow(os.dup(file.fileno()), 0)
        else:
            path = os.path.abspath(os.path.expanduser(events))
            earlier = os.path.getsize(path) if os.path.isfile(path) else 0
            yield calls.start(self._options, path)
            if os.path.isfile(path):
                self._follow(os.open(path, os.O_RDONLY), earlier)

    def _follow(self, fd: int, start: int) -> None:
        self._log = fd, start
        weakref.finalize(self, os.close, fd)

    def _name_in(self, event: Event) -> str | None:
        """A sub-agent's name in a log starts with its parent's, which it is not told."""
        run: str = event["run"]
        return run if run == self.name or (is_inside() and run.endswith(f"/{self.name}")) else None

    def _events(self, follow: bool) -> Iterator[Event | None]:
        """None stands for a wait."""
        if self._log is None:
            raise SandboxError(f"{self.name} keeps no log to read", remedy="start it with events=True")
        (fd, offset), partial, ours = self._log, b"", None
        while True:
            is_last_look = self._is_closed or not follow
            while data := os.pread(fd, 1 << 16, offset):
                offset += len(data)
                *lines, partial = (partial + data).split(b"\n")
                # Other runs may share the file.
                for event in map(json.loads, lines):
                    ours = ours or self._name_in(event)
                    if ours and calls.is_within(event["run"], ours):
                        yield event
                    if (event["event"], event["run"]) == ("exit", ours):
                        return
            if is_last_look:
                return
            yield None
