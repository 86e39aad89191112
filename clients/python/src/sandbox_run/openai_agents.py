"""A sandbox client for the OpenAI Agents SDK: `SandboxRunConfig(client=SandboxRunClient())`."""

from __future__ import annotations

import io
import os
import shlex
import tempfile
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.pty_types import (
    PtyExecUpdate,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
)
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, User

from . import _scratch as scratch
from ._calls import Options
from ._errors import FileError, NotRunning, Refused, SandboxError, TimedOut, TooLarge
from ._openai_commands import Commands
from ._sandbox_async import AsyncSandbox

if TYPE_CHECKING:
    from typing_extensions import Unpack

DEFAULT_ROOT = Manifest().root


class SandboxRunState(SandboxSessionState):
    """It holds no policy: that is the client's, also for a session that is resumed."""

    type: Literal["sandbox_run"] = "sandbox_run"
    is_scratch: bool = False


def check_user(user: str | User | None) -> None:
    if user is not None:
        raise Refused(f"a sandbox has only its caller's user, and not {user!r}")


class SandboxRunSession(BaseSandboxSession):
    state: SandboxRunState

    def __init__(self, state: SandboxRunState, options: Options) -> None:
        self.state, self._options = state, options
        self.sandbox = AsyncSandbox()
        self._commands = Commands()

    async def _ensure_backend_started(self) -> None:
        if await self.running():
            return
        manifest, options = self.state.manifest, self._options.copy()
        os.makedirs(manifest.root, exist_ok=True)
        grants = (f"--grant{'-ro' * grant.read_only}={grant.path}" for grant in manifest.extra_path_grants)
        options["flags"] = [*options.get("flags", ()), *grants]
        env, paths = options.get("env", {}), options.get("paths", {})
        options["env"] = {**env, "set": {**env.get("set", {}), **await manifest.environment.resolve()}}
        # The SDK keeps its helper scripts in /tmp/openai-agents, and they are nobody's work.
        options["paths"] = {**paths, "scratch": [*paths.get("scratch", ()), "openai-agents"]}
        options["working_dir"] = manifest.root
        if self.state.is_scratch:
            options = scratch.options_for(manifest.root, options)
        self.sandbox = await AsyncSandbox(**options).start()

    async def _after_start_failed(self) -> None:
        await self.sandbox.close()

    async def _shutdown_backend(self) -> None:
        await self.sandbox.close()

    async def running(self) -> bool:
        try:
            await self.sandbox.exec(["true"])
        except NotRunning:
            return False
        return True

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        check_user(user)
        # The default is a login shell, whose /etc/profile would take the toolchains off PATH.
        return super()._prepare_exec_command(
            *command, shell=["sh", "-c"] if shell is True else shell, user=None
        )

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        try:
            result = await self.sandbox.exec(command, timeout=timeout)
        except TimedOut as error:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout, cause=error) from error
        except SandboxError as error:
            raise errors.ExecTransportError(command=command, message=str(error), cause=error) from error
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=result.status)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        words = self._prepare_exec_command(*command, shell=shell, user=user)
        if tty:
            words = ["script", "--quiet", "--return", "--command", f"exec {shlex.join(words)}", "/dev/null"]
        # As with the SDK's own clients, only a command with a terminal takes input.
        number = await self._commands.add(
            self.sandbox.spawn(words, timeout=timeout, input=None if tty else b"")
        )
        pause = clamp_pty_yield_time_ms(10_000 if yield_time_s is None else int(yield_time_s * 1000))
        return await self._commands.update(number, "", pause / 1000, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        asked = int((yield_time_s or 0) * 1000)
        pause = resolve_pty_write_yield_time_ms(yield_time_ms=asked, input_empty=not chars)
        return await self._commands.update(session_id, chars, pause / 1000, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._commands.end_all()

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        # By default links are resolved on the host, which has other files than the sandbox.
        return Path(self._workspace_path_policy().normalize_sandbox_path(path, for_write=for_write))

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        check_user(user)
        try:
            return io.BytesIO(await self.sandbox.read(await self._validate_path_access(path)))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (FileError, TooLarge) as error:
            raise errors.WorkspaceArchiveReadError(
                path=path, context={"reason": str(error)}, cause=error
            ) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        check_user(user)
        content = coerce_write_payload(path=path, data=data).stream.read()
        try:
            await self.sandbox.write(await self._validate_path_access(path, for_write=True), content)
        except FileError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, message=str(error), cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        skipped = (f"--exclude=./{path}" for path in self._persist_workspace_skip_relpaths())
        archive = tempfile.TemporaryFile()
        async with self.sandbox.spawn(["tar", "--no-wildcards", *skipped, "-cf", "-", "."]) as tar:
            async for chunk in tar:
                if chunk.stream == "stdout":
                    archive.write(chunk.data)
            # With 1, a file has changed while it was read.
            if (status := (await tar.wait()).status) > 1:
                archive.close()
                raise errors.WorkspaceArchiveReadError(
                    path=self._workspace_root_path(), context={"status": status}
                )
        archive.seek(0)
        return cast(io.IOBase, archive)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        # It is unpacked inside, so it can reach nothing that a command cannot.
        root = self._workspace_root_path()
        content = coerce_write_payload(path=root, data=data).stream.read()
        result = await self.sandbox.exec(["tar", "--no-same-owner", "-xf", "-"], input=content)
        if result.status:
            raise errors.WorkspaceArchiveWriteError(path=root, message=result.stderr)


class SandboxRunClient(BaseSandboxClient[None]):
    """Takes the options of a `Sandbox`.

    The workspace is `working_dir`, or else the manifest's `root`, or else a new directory for each session.
    """

    backend_id = "sandbox_run"
    supports_default_options = True

    def __init__(self, **options: Unpack[Options]) -> None:
        self._options = options
        # Only these are ever removed, whatever a saved state says.
        self._scratch: set[str] = set()

    def _new_scratch(self) -> str:
        self._scratch.add(directory := scratch.make())
        return directory

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        if manifest.users or manifest.groups:
            raise Refused("a sandbox has only its caller's user, and the manifest names others")
        if moved := [
            grant.path for grant in manifest.extra_path_grants if grant.host_path not in (None, grant.path)
        ]:
            raise Refused(
                f"a grant has the same path inside as on the host, so {moved[0]} takes no `host_path`"
            )
        given = self._options.get("working_dir") or manifest.root
        is_scratch = given == DEFAULT_ROOT and "working_dir" not in self._options
        root = self._new_scratch() if is_scratch else os.path.realpath(os.path.expanduser(given))
        # The runner asks for a snapshot by default. Restoring one would wipe the user's own later edits.
        if not is_scratch and not isinstance(snapshot, SnapshotBase):
            snapshot = None
        session_id = uuid.uuid4()
        state = SandboxRunState(
            session_id=session_id,
            manifest=manifest.model_copy(update={"root": root}, deep=True),
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            is_scratch=is_scratch,
        )
        return self._wrap_session(SandboxRunSession(state, self._options))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, SandboxRunState):
            raise TypeError(f"not the state of a sandbox-run session: {type(state).__name__}")
        state.assert_path_grants_rebound()
        root = state.manifest.root
        is_kept = root in self._scratch if state.is_scratch else os.path.isdir(root)
        if state.is_scratch and not is_kept:
            manifest = state.manifest.model_copy(update={"root": self._new_scratch()})
            state = state.model_copy(update={"manifest": manifest, "workspace_root_ready": False})
        session = SandboxRunSession(state, self._options)
        session._set_start_state_preserved(is_kept)
        return self._wrap_session(session)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session._inner.shutdown()
        if (root := session.state.manifest.root) in self._scratch:
            await scratch.remove(root)
            self._scratch.discard(root)
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SandboxRunState)
