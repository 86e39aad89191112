"""Each subcommand's arguments and the meaning of its answer, for both kinds of sandbox."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar, cast

from ._binary import own_code
from ._child import Capture, Child
from ._errors import Conflict, NotRunning, NoWork, SandboxError, TooLarge, failure
from ._process import duration, encode
from ._records import Applied, Change, Request, Stream
from .policy import Policy, Text

T = TypeVar("T")
MAX_BYTES = 128 << 20
log = logging.getLogger("sandbox_run")


class LaunchOptions(Policy, total=False):
    profile: Text | Sequence[Text]
    """Names or files, merged in order. The default is `dev`, and inside a sandbox that one's policy."""
    name: str
    flags: Sequence[Text]
    """Further arguments of the command line, such as `["--session", "fix"]`."""


class Options(LaunchOptions, total=False):
    """The keys of a profile, which count as flags, and these."""

    idle: float
    """End it when no command or copy has run for this many seconds."""
    events: bool | Text
    """Keep a log for `events()`: in this file, or with True in one that has no name."""


class ApplyOptions(TypedDict, total=False):
    check: bool
    partial: bool
    markers: bool
    theirs: bool
    branch: str


def launch(options: LaunchOptions) -> tuple[list[str], str]:
    """The flags of a launch that ends with this program, and the JSON for its `--policy`."""
    policy: dict[str, Any] = dict(options)
    profiles, name, more = policy.pop("profile", ()), policy.pop("name", None), policy.pop("flags", ())
    if isinstance(more, str):
        raise TypeError("`flags` is a list of arguments")
    profiles = [profiles] if isinstance(profiles, str | os.PathLike) else profiles
    flags = [f"--owner={os.getpid()}", *own_code(), *(f"--profile={os.fsdecode(one)}" for one in profiles)]
    flags += [] if name is None else [f"--name={name}"]
    return flags + [os.fsdecode(word) for word in more], json.dumps(policy, default=os.fspath)


@dataclass
class Call(Generic[T]):
    arguments: list[str]
    parse: Callable[[bytes], T]
    stdin: bytes = b""
    max_bytes: int = MAX_BYTES
    answers: Sequence[int] = (0, 1)
    """The statuses that are no failure. With 1, a path was in conflict or could not be shown."""
    ignores: type[SandboxError] | None = None
    """An error that counts as an empty answer."""
    if_interrupted: Callable[[bytes], object] | None = None
    """Gets the output so far."""
    is_transaction: bool = False
    """SIGTERM makes it finish or roll back, where SIGKILL would leave the host's files half changed."""

    def run(self) -> T:
        output, child = Capture(self.max_bytes), Child(self.arguments, self.stdin)
        try:
            while child.open and not output.dropped:
                self._keep(output, child.receive())
        except BaseException:
            self._interrupt(child, output)
            raise
        return self._finish(child, output)

    async def run_async(self) -> T:
        output, child = Capture(self.max_bytes), Child(self.arguments, self.stdin)
        try:
            while child.open and not output.dropped:
                self._keep(output, await child.receive_async())
        except BaseException:
            self._interrupt(child, output)
            raise
        return self._finish(child, output)

    @staticmethod
    def _keep(output: Capture, received: tuple[Stream, bytes] | None) -> None:
        if received and received[0] == "stdout":
            output.add(received[1])

    def _interrupt(self, child: Child, output: Capture) -> None:
        if self.is_transaction:
            child.process.terminate()
            while child.open:
                child.receive()
        else:
            child.process.kill()
        child.process.wait()
        while received := child.receive(0):
            self._keep(output, received)
        child.close()
        if self.if_interrupted:
            self.if_interrupted(output.content())

    def _finish(self, child: Child, output: Capture) -> T:
        status = child.close()
        if output.dropped:
            raise TooLarge(
                f"the output of `{' '.join(self.arguments)}` is larger than {self.max_bytes} bytes",
                remedy="raise `max_bytes`",
            )
        if status not in self.answers:
            error = failure(status, child.last_errors, is_copy=self.arguments[0] == "cp")
            if not (self.ignores and isinstance(error, self.ignores)):
                raise error
            return self.parse(b"")
        answer = self.parse(output.content())
        if child.last_errors:
            log.warning("%s", child.last_errors.decode(errors="replace").rstrip())
        return answer


def nothing(_: bytes) -> None:
    return None


def paths_after(arguments: list[str], paths: Sequence[Text]) -> list[str]:
    return [*arguments, "--", *map(os.fsdecode, paths)]


def start(options: Options, events: str | None) -> Call[str]:
    def name(output: bytes) -> str:
        return output.decode().strip()

    rest = {key: value for key, value in options.items() if key not in ("idle", "events")}
    flags, policy = launch(cast(LaunchOptions, rest))
    flags += [f"--idle={duration(options['idle'])}"] if "idle" in options else []
    flags += [f"--events={events}"] if events else []
    # If `start` is killed before it has printed the name, the sandbox ends by itself. With a name of our own
    # we can also wait for that. One that we are given could be another sandbox's.
    own = None if any(flag.startswith("--name") for flag in flags) else os.urandom(4).hex()
    flags += [f"--name={own}"] if own else []

    def abandon(output: bytes) -> None:
        if started := name(output) or own:
            Call(["stop", started], nothing, ignores=NotRunning).run()

    return Call(["start", "--policy=-", *flags], name, stdin=policy.encode(), if_interrupted=abandon)


def stop(run: str) -> None:
    """The runner's warnings name the work that was kept, also if the sandbox has ended by itself."""
    try:
        Call(["stop", run], nothing).run()
    except NotRunning:
        Call(["wait", run], nothing, answers=range(256)).run()


def read(run: str, path: Text, max_bytes: int) -> Call[bytes]:
    return Call(["cp", f"{run}:{os.fsdecode(path)}", "-"], bytes, max_bytes=max_bytes)


def write(run: str, path: Text, data: str | bytes) -> Call[None]:
    return Call(
        ["cp", "--parents", "--if-writable", "-", f"{run}:{os.fsdecode(path)}"], nothing, encode(data)
    )


def local(path: Text) -> str:
    """Spelled so that `cp` takes it for no flag, stream or sandbox."""
    if not os.fspath(path):
        raise ValueError("a path is empty")
    return os.path.join(".", os.fsdecode(path))


def upload(run: str, source: Text, target: Text) -> Call[None]:
    return Call(["cp", local(source), f"{run}:{os.fsdecode(target)}"], nothing)


def download(run: str, source: Text, target: Text) -> Call[None]:
    return Call(["cp", f"{run}:{os.fsdecode(source)}", local(target)], nothing)


def grant(run: str, path: Text, read_only: bool) -> Call[None]:
    return Call(paths_after(["grant", run, *["--ro"] * read_only], [path]), nothing)


def change_host(run: str, verb: str, host: str) -> Call[None]:
    return Call(["grant", run, f"--{verb}-host={host}"], nothing)


def is_within(name: str, run: str) -> bool:
    return f"{name}/".startswith(f"{run}/")


def requests(run: str) -> Call[list[Request]]:
    return Call(
        ["requests", "--json"], lambda rows: [row for row in json.loads(rows) if is_within(row["run"], run)]
    )


def id_of(request: Request | str) -> str:
    return request if isinstance(request, str) else request["id"]


def approve(request: Request | str, path: Text | None, read_only: bool) -> Call[None]:
    named = [] if path is None else [path]
    return Call(paths_after(["approve", *["--ro"] * read_only], [id_of(request), *named]), nothing)


def refuse(request: Request | str, why: str | None) -> Call[None]:
    return Call(paths_after(["refuse", *([f"--why={why}"] if why else [])], [id_of(request)]), nothing)


def diff(run: str, paths: Sequence[Text], max_bytes: int) -> Call[str]:
    def text(patch: bytes) -> str:
        return patch.decode(errors="surrogateescape")

    return Call(paths_after(["diff", run], paths), text, max_bytes=max_bytes, ignores=NoWork)


def changes(run: str, paths: Sequence[Text]) -> Call[list[Change]]:
    return Call(
        paths_after(["diff", "--json", run], paths), lambda rows: json.loads(rows or "[]"), ignores=NoWork
    )


def unless_in_conflict(report: Applied) -> Applied:
    if report["conflicts"] and not report["written"]:
        found = "; ".join(
            f"{conflict['path']}: {conflict['reason']}" for conflict in report["conflicts"][:20]
        )
        error = Conflict(f"nothing was changed, because of conflicts: {found}")
        error.report = report
        raise error
    return report


def apply(run: str, paths: Sequence[Text], options: ApplyOptions) -> Call[Applied]:
    def parse(output: bytes) -> Applied:
        if not output:
            return Applied(
                written=False,
                done=True,
                applied=[],
                merged=[],
                marked=[],
                conflicts=[],
                left_out=[],
                warnings=[],
            )
        report: Applied = json.loads(output)
        return report if options.get("check") else unless_in_conflict(report)

    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items() if value]
    return Call(
        paths_after(["apply", "--json", run, *flags], paths), parse, ignores=NoWork, is_transaction=True
    )


def undo(run: str) -> Call[None]:
    def parse(output: bytes) -> None:
        unless_in_conflict(json.loads(output))

    return Call(["undo", "--json", run], parse, is_transaction=True)


def discard(run: str) -> Call[None]:
    return Call(["discard", run], nothing, ignores=NoWork)
