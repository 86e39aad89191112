"""The exceptions, and reading them from `--json-errors`."""

import errno as codes
import json

from ._records import Applied, Result


class SandboxError(Exception):
    """What failed, and often what to do about it."""

    kind = "system"
    errno: int | None

    def __init__(self, message: str, *, remedy: str | None = None, errno: int | None = None) -> None:
        super().__init__(message)
        self.message, self.remedy, self.errno = message, remedy, errno

    def __str__(self) -> str:
        return f"{self.message}\n  {self.remedy}" if self.remedy else self.message


class Refused(SandboxError):
    """An option is wrong, or the policy forbids it."""

    kind = "refused"


class NotRunning(SandboxError):
    """The sandbox has ended."""

    kind = "not-running"


class NoWork(SandboxError):
    kind = "no-work"


class Unsupported(SandboxError):
    """This host does not allow a sandbox. `sandbox-run doctor` says more."""

    kind = "unsupported"


class TooLarge(SandboxError):
    """A file or a patch is larger than `max_bytes`."""

    kind = "too-large"


class TimedOut(SandboxError, TimeoutError):
    """The command was ended at its timeout. `result` has its output so far."""

    kind = "timed-out"
    result: Result


class CommandFailed(SandboxError):
    """With `check=True`, the status was not 0."""

    kind = "command-failed"
    result: Result


class Conflict(SandboxError):
    """Nothing was applied or undone, because of the conflicts in `report`."""

    kind = "conflict"
    report: Applied


class FileError(SandboxError, OSError):
    """A file cannot be read or written. Where Python has a class for `errno`, it is of that class too."""

    kind = "file"


class FileMissing(FileError, FileNotFoundError):
    pass


class FileForbidden(FileError, PermissionError):
    pass


class FileIsDirectory(FileError, IsADirectoryError):
    pass


class FileIsNoDirectory(FileError, NotADirectoryError):
    pass


BY_KIND: dict[str, type[SandboxError]] = {
    "usage": Refused,
    **{error.kind: error for error in (Refused, NotRunning, NoWork, Unsupported)},
}
BY_ERRNO: dict[int | None, type[SandboxError]] = {
    codes.ENOENT: FileMissing,
    codes.EISDIR: FileIsDirectory,
    codes.ENOTDIR: FileIsNoDirectory,
    # A guarded file is a mount, and so is busy.
    **dict.fromkeys([codes.EACCES, codes.EPERM, codes.EROFS, codes.EBUSY], FileForbidden),
}


def failure(status: int, stderr: bytes, *, is_copy: bool = False) -> SandboxError:
    """The error with which the binary has ended."""
    text = stderr.decode(errors="replace").strip()
    try:
        error = json.loads(text.rpartition("\n")[2])["error"]
    except (ValueError, KeyError, TypeError):
        # `cp` has named each file that it left out, or the binary was killed.
        return (FileError if is_copy else SandboxError)(text or f"sandbox-run ended with status {status}")
    kind = BY_KIND.get(error["kind"], SandboxError)
    if is_copy and kind is not NotRunning:
        kind = BY_ERRNO.get(error["errno"], FileError)
    return kind(error["message"], remedy=error["remedy"], errno=error["errno"])
