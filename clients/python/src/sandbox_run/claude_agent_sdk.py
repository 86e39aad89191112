"""Confines the whole of Claude Code for its Agent SDK: `ClaudeAgentOptions(cli_path=cli_path())`."""

from __future__ import annotations

import functools
import importlib.util
import os
import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from ._binary import binary
from ._calls import LaunchOptions, launch
from ._child import anonymous_file
from ._errors import SandboxError
from .policy import Text

if TYPE_CHECKING:
    from typing_extensions import Unpack


def find_claude() -> str:
    """As the SDK does: its own copy, or else the one on PATH."""
    sdk = importlib.util.find_spec("claude_agent_sdk")
    if sdk and sdk.origin and (bundled := Path(sdk.origin).with_name("_bundled") / "claude").is_file():
        return str(bundled)
    if found := shutil.which("claude"):
        return found
    raise SandboxError("cannot find Claude Code", remedy="install claude-agent-sdk, or pass claude=PATH")


@functools.cache
def as_program(script: str) -> str:
    """It has no name in any directory, so no sandbox can change it, and it goes when this program ends."""
    with anonymous_file(os.fsencode(script)) as file:
        os.fchmod(file.fileno(), 0o500)
        # The kernel runs no file that is open for writing.
        return f"/proc/{os.getpid()}/fd/{os.open(f'/proc/self/fd/{file.fileno()}', os.O_RDONLY)}"


def cli_path(claude: Text | None = None, **options: Unpack[LaunchOptions]) -> str:
    """A program that runs Claude Code in a sandbox with these options, for as long as this process lives.

    The working directory is the SDK's `cwd`. The profile `claude` is added to those that are named.
    """
    program = os.path.realpath(claude or find_claude())
    flags, policy = launch({"profile": "dev", **options})
    flags += ["--profile=claude", f"--grant-ro={program}", "--policy=/dev/fd/3"]
    # The SDK's arguments pass as they are, and JSON has no line that could end the quoted document.
    return as_program(
        f"#!/bin/sh\nexec {shlex.join([binary(), *flags, '--', program])} \"$@\" 3<<'END'\n{policy}\nEND\n"
    )
