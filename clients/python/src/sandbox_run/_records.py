"""What calls return. The dictionaries are the command line's JSON, which may gain fields."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

Event = dict[str, Any]
Stream = Literal["stdout", "stderr"]


@dataclass(frozen=True)
class Result:
    """How a command has ended, and what it wrote."""

    status: int
    """As a shell gives it: 128 and the number for a signal, 126 or 127 if the program could not be run."""
    signal: int | None
    ending: str
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """A stream was cut at `max_output`, and ends with a line that says so."""
    seconds: float

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Chunk(NamedTuple):
    """A piece of a running command's output. In `text`, a character that was split comes with its last byte."""

    stream: Stream
    data: bytes
    text: str


class Change(TypedDict):
    path: str
    directory: bool
    binary: bool
    insertions: int | None
    deletions: int | None
    conflict: str | None


class Obstacle(TypedDict):
    path: str
    reason: str


class Applied(TypedDict):
    written: bool
    done: bool
    applied: list[str]
    merged: list[str]
    marked: list[str]
    conflicts: list[Obstacle]
    left_out: list[Obstacle]
    warnings: list[str]


class Request(TypedDict):
    id: str
    run: str
    kind: Literal["path", "host"]
    target: str
    access: Literal["read", "write"] | None
    why: str | None
    must_be_named: bool
