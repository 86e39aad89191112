"""A working directory that is thrown away, for the frameworks that give each task a new one."""

import asyncio
import os
import shutil
import tempfile

from ._calls import Options
from ._sandbox_async import AsyncSandbox


def make() -> str:
    return os.path.realpath(tempfile.mkdtemp(prefix="sandbox-run-work-"))


def options_for(directory: str, options: Options) -> Options:
    """`dev` would keep a cache for each of these directories. Nothing that the task leaves is rescued."""
    paths = options.get("paths", {})
    return {"profile": "ci", **options, "working_dir": directory, "paths": {**paths, "scratch": ["*"]}}


async def remove(directory: str) -> None:
    try:
        await asyncio.to_thread(shutil.rmtree, directory)
    except FileNotFoundError:
        pass
    except PermissionError:
        # From inside, so that no link of the task's can lead this to another file.
        os.chmod(directory, 0o700)
        async with AsyncSandbox(**options_for(directory, {})) as box:
            await box.exec(["chmod", "-R", "u+rwx", "."])
        await asyncio.to_thread(shutil.rmtree, directory)
