"""Confine commands, and the agents that run them, on Linux.

with Sandbox(profile="ci") as box:
    print(box.exec(["make", "test"], timeout=60).stdout)
"""

from ._binary import binary
from ._calls import Options
from ._errors import (
    CommandFailed,
    Conflict,
    FileError,
    NotRunning,
    Refused,
    SandboxError,
    TimedOut,
    TooLarge,
    Unsupported,
)
from ._process import AsyncProcess, Process
from ._records import Applied, Change, Chunk, Event, Request, Result
from ._sandbox import Sandbox
from ._sandbox_async import AsyncSandbox

__all__ = [
    "Applied",
    "AsyncProcess",
    "AsyncSandbox",
    "Change",
    "Chunk",
    "CommandFailed",
    "Conflict",
    "Event",
    "FileError",
    "NotRunning",
    "Options",
    "Process",
    "Refused",
    "Request",
    "Result",
    "Sandbox",
    "SandboxError",
    "TimedOut",
    "TooLarge",
    "Unsupported",
    "binary",
]
