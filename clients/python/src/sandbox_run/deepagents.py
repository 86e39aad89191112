"""A backend for deepagents: `create_deep_agent(model, backend=SandboxRunBackend())`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._calls import Options
from ._errors import FileError, TimedOut, TooLarge
from ._process import AsyncProcess, ExecOptions
from ._records import Result
from ._sandbox import Sandbox

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

# Models write for bash. A sandbox has the host's system directories.
SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
# The kernel takes no argument of 128 KiB, so a longer script comes through standard input.
LONGEST_ARGUMENT = 120_000
REASONS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


def reason(error: Exception) -> str:
    return next((name for kind, name in REASONS.items() if isinstance(error, kind)), str(error))


def is_valid(path: str) -> bool:
    return path.startswith("/") and "\0" not in path


def response(result: Result) -> ExecuteResponse:
    return ExecuteResponse(result.stdout + result.stderr, result.status, result.truncated)


class SandboxRunBackend(BaseSandbox):
    """Takes the options of a `Sandbox`, which is its attribute `sandbox`. `timeout` is for each command."""

    def __init__(self, *, timeout: int = 120, **options: Unpack[Options]) -> None:
        self.sandbox, self._timeout = Sandbox(**options), timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.sandbox.close()

    @property
    def id(self) -> str:
        return self.sandbox.name

    def _call(self, script: str, timeout: int | None) -> tuple[list[str], ExecOptions]:
        options: ExecOptions = {"timeout": (self._timeout if timeout is None else timeout) or None}
        if len(script.encode(errors="replace")) > LONGEST_ARGUMENT or "\0" in script:
            script, options["input"] = 'eval "$(cat)"', script
        return [SHELL, "-c", f"exec 2>&1; {script}"], options

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        arguments, options = self._call(command, timeout)
        try:
            return response(self.sandbox.exec(arguments, **options))
        except TimedOut as error:
            return response(error.result)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        # Not in a thread, as by default, where cancelling would leave the command running.
        arguments, options = self._call(command, timeout)
        try:
            return response(await AsyncProcess(self.sandbox._live, arguments, options, has_pipe=False).wait())
        except TimedOut as error:
            return response(error.result)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not is_valid(path):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.sandbox.write(path, content)
        except FileError as error:
            return FileUploadResponse(path, error=reason(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not is_valid(path):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, content=self.sandbox.read(path))
        except (FileError, TooLarge) as error:
            return FileDownloadResponse(path, error=reason(error))
