"""A sandbox for Inspect AI, which finds it by an entry point: `Task(..., sandbox="sandbox-run")`."""

from __future__ import annotations

import errno
import json
import os
import pwd
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from . import _scratch as scratch
from ._binary import binary
from ._calls import Options
from ._errors import FileError, NotRunning, Refused, SandboxError, TimedOut, TooLarge
from ._sandbox_async import AsyncSandbox

if TYPE_CHECKING:
    from typing_extensions import Unpack

NAME = "sandbox-run"


class Config(BaseModel, frozen=True):
    # As JSON, because Inspect hashes a configuration.
    options: str


def sandbox_run(**options: Unpack[Options]) -> SandboxEnvironmentSpec:
    """For `Task(sandbox=...)`, with the options of a `Sandbox`. They are written to the evaluation's log."""
    return SandboxEnvironmentSpec(NAME, Config(options=json.dumps(options, default=os.fspath)))


def check_user(user: str | None) -> None:
    ours = {None, str(os.geteuid())}
    with suppress(KeyError):
        ours.add(pwd.getpwuid(os.geteuid()).pw_name)
    if user not in ours:
        raise SandboxUserUnsupportedError(f"a sandbox has only its caller's user, and not {user!r}")


@contextmanager
def as_inspect_errors(path: str | None = None) -> Iterator[None]:
    try:
        yield
    except NotRunning as error:
        raise SandboxUnavailableError(str(error)) from error
    except TimedOut as error:
        output = error.result.stdout + error.result.stderr
        raise SandboxTimeoutError(str(error), output, reason="command") from error
    except TooLarge as error:
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
    except FileError as error:
        # Inspect shows these two to the model.
        error.strerror, error.filename = error.message, path
        raise


@sandboxenv(name=NAME)
class SandboxRunEnvironment(SandboxEnvironment):
    """Each sample gets a sandbox, and a new directory unless `working_dir` names one."""

    def __init__(self, sandbox: AsyncSandbox, scratch_directory: str | None = None) -> None:
        super().__init__()
        self.sandbox, self._scratch = sandbox, scratch_directory

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return Config(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        options: Options = {}
        if isinstance(config, Config):
            options = json.loads(config.options)
        elif isinstance(config, str):
            options = {"profile": os.path.abspath(config) if config.endswith(".toml") else config}
        elif config is not None:
            raise TypeError(f"{NAME} takes a profile, or sandbox_run(...), and not {type(config).__name__}")
        if "working_dir" in options:
            return {"default": cls(await AsyncSandbox(**options).start())}
        directory = scratch.make()
        try:
            return {
                "default": cls(
                    await AsyncSandbox(**scratch.options_for(directory, options)).start(), directory
                )
            }
        except BaseException:
            os.rmdir(directory)
            raise

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            ours = environment.as_type(cls)
            await ours.sandbox.close()
            if ours._scratch:
                await scratch.remove(ours._scratch)

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        check_user(user)
        return SandboxConnection(
            type=NAME, command=shlex.join([binary(), "exec", self.sandbox.name, "--", "bash"])
        )

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        check_user(user)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            with as_inspect_errors():
                result = await self.sandbox.exec(
                    cmd, input=input, cwd=cwd, env=env, timeout=timeout or None, max_output=limit
                )
        except SandboxError as error:
            # The model's own mistakes must not end the sample: a missing directory, or too long a command.
            if isinstance(error, Refused) or error.errno in (
                errno.ENOENT,
                errno.ENOTDIR,
                errno.EACCES,
                errno.E2BIG,
            ):
                return ExecResult(False, 126, "", str(error))
            raise
        if (result.ending, result.status) == ("cannot-exec", 126):
            raise PermissionError(errno.EACCES, result.stderr.strip(), cmd[0])
        if result.truncated:
            limit_text = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit_text, result.stdout + result.stderr)
        return ExecResult(result.status == 0, result.status, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        check_user(user)
        with as_inspect_errors(file):
            await self.sandbox.write(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        check_user(user)
        with as_inspect_errors(file):
            content = await self.sandbox.read(file, max_bytes=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        return content.decode() if text else content
