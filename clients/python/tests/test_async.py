"""What is particular to asyncio: running side by side, and cancellation."""

import asyncio
import os
import random
import subprocess

import anyio
import pytest
from support import eventually, has_sleeper, listed

from sandbox_run import AsyncSandbox, NotRunning, TimedOut


async def test_calls_work_and_overlap(project, home):
    with pytest.raises(NotRunning, match="async with"):
        await AsyncSandbox().exec(["true"])
    async with AsyncSandbox(copy_on_write=True, events=True) as box:
        # Each can end only while the other runs.
        await box.shell("mkfifo /var/tmp/pipe", check=True)
        read, _ = await asyncio.gather(box.shell("cat /var/tmp/pipe"), box.shell("echo met > /var/tmp/pipe"))
        assert read.stdout == "met\n"
        (home / "data").mkdir()
        await box.grant(home / "data")
        await box.write("new/file", "text\n")
        await box.download("new", home / "data")
        await box.upload(home / "data/new/file", "copy")
        assert await box.read("copy") == b"text\n"
        with pytest.raises(TimedOut):
            await box.exec(["sleep", "600"], timeout=0.1)
    assert [event async for event in box.events(follow=True)][-1]["event"] == "exit"
    assert "+text" in await box.diff() and await box.changes()
    await box.apply()
    assert (project / "copy").read_text() == "text\n"
    await box.undo()
    await box.discard()
    assert not (project / "copy").exists() and not listed("runs")


async def test_one_task_writes_while_another_reads(project):
    data = os.urandom(5_000_000)
    async with AsyncSandbox() as box, box.spawn(["cat"]) as process:

        async def write():
            await process.write(data)
            process.close_stdin()

        writer = asyncio.create_task(write())
        assert b"".join([chunk.data async for chunk in process]) == data
        await writer
        assert (await process.wait()).status == 0


async def test_a_request_is_answered(home):
    (home / "data").mkdir()
    async with AsyncSandbox() as box:
        asker = asyncio.create_task(
            box.exec(["sandbox-run", "ask", "--grant", home / "data", "--wait", "5m"])
        )
        await box.approve(await anext(box.requests(follow=True)), read_only=True)
        assert (await asker).status == 0
        assert "Read-only" in (await box.exec(["touch", home / "data/file"])).stderr


async def test_a_cancelled_task_ends_its_command_and_no_other(project):
    async with AsyncSandbox() as box, box.spawn(["cat"]) as bystander:
        task = asyncio.create_task(box.shell("setsid sleep 600 & yes"))
        await asyncio.to_thread(eventually, lambda: has_sleeper(box.name))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        eventually(lambda: not has_sleeper(box.name))
        await bystander.write("alive")
        assert (await bystander.wait()).stdout == "alive"


async def test_a_cancelled_apply_leaves_the_project_as_it_was(project):
    script = "git init -q && git add . && git -c user.name=Ada -c user.email=ada@example.org commit -qm first"
    await asyncio.to_thread(subprocess.run, script, shell=True, check=True)
    async with AsyncSandbox(copy_on_write=True) as box:
        await box.shell("echo new > README && git add .", check=True)
    # It waits for this lock when its new files are written, and before they are in place.
    (project / ".git/index.lock").touch()
    task = asyncio.create_task(box.apply())
    while not list(project.glob(".sandbox-run-apply-*")):
        assert not task.done()
        await asyncio.sleep(0.005)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not list(project.rglob(".sandbox-run-apply-*")) and (project / "README").read_text() == "hello\n"
    (project / ".git/index.lock").unlink()
    await box.apply()
    assert (project / "README").read_text() == "new\n"


@pytest.mark.parametrize("is_named", [False, True])
async def test_cancelling_at_any_moment_leaves_no_sandbox(project, is_named):
    async def work():
        async with AsyncSandbox(**{"name": os.urandom(4).hex()} if is_named else {}) as box:
            await box.exec(["true"])

    loop = asyncio.get_running_loop()
    began = loop.time()
    await work()
    whole, moments = loop.time() - began, random.Random(1)
    for _ in range(40):
        # Unlike asyncio's own, this scope also cancels every `await` of the cleaning up.
        with anyio.move_on_after(moments.uniform(0, whole)):
            await work()
    eventually(lambda: not listed("ps"))
