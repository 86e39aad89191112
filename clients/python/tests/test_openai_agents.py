import io
import json
import os
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall
from support import ENOENT, SECRET, listed

from sandbox_run import Refused
from sandbox_run.openai_agents import SandboxRunClient


def patch(text):
    body = f"*** Begin Patch\n{text}\n*** End Patch"
    return ResponseCustomToolCall(
        type="custom_tool_call", name="apply_patch", call_id=str(hash(text)), input=body
    )


def command(script):
    return function_call("exec_command", {"cmd": script, "yield_time_ms": 30_000}, call_id=str(hash(script)))


async def results_of(calls, client, manifest=None):
    model = ScriptedModel([*([call] for call in calls), [assistant_message("done")]])
    agent = SandboxAgent(name="worker", model=model, default_manifest=manifest)
    config = RunConfig(sandbox=SandboxRunConfig(client=client), tracing_disabled=True)
    run = await Runner.run(agent, "Say goodbye", run_config=config)
    return [str(item.output) for item in run.new_items if item.type == "tool_call_output_item"]


@pytest.mark.parametrize("granted", [[], [".ssh"]])
async def test_an_agent_edits_the_project_and_reads_a_key_only_if_granted(project, home, granted):
    calls = [
        patch("*** Update File: README\n@@\n-hello\n+goodbye"),
        patch("*** Add File: new/answer\n+42"),
        command(f"ln -s {home}/.ssh/id_ed25519 link; cat link"),
        patch(f"*** Update File: link\n*** Move to: copy\n@@\n-{SECRET}\n+{SECRET}!"),
    ]
    results = await results_of(calls, SandboxRunClient(working_dir=project, home={"read": granted}))
    assert ((project / "README").read_text(), (project / "new/answer").read_text()) == ("goodbye\n", "42")
    assert (SECRET if granted else ENOENT) in results[2]
    assert (project / "copy").exists() == bool(granted), results
    assert listed("runs") == [] and not list(home.rglob("*.tar"))


async def test_a_manifest_furnishes_a_new_directory_that_is_removed(project, home):
    (home / "data").mkdir()
    (home / "data/file").write_text("granted")
    manifest = Manifest(
        entries={"task/notes": File(content=b"given")},
        environment=Environment(value={"A": "set"}),
        extra_path_grants=(SandboxPathGrant(path=str(home / "data"), read_only=True),),
    )
    script = f"pwd; cat task/notes ~/data/file; echo $A; touch ~/data/new {project}/README"
    [output] = await results_of([command(script)], SandboxRunClient(), manifest)
    [directory] = [line for line in output.splitlines() if "sandbox-run-work-" in line]
    assert "givengrantedset" in output and "Read-only" in output and ENOENT in output
    assert not os.path.exists(directory) and listed("runs") == []


async def test_a_session_resumes_from_its_snapshot_and_removes_only_its_own(project, home):
    client = SandboxRunClient()
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=home / "snapshots")) as session:
        await session.write(Path("a/file"), io.BytesIO(b"kept"))
    saved = json.loads(json.dumps(client.serialize_session_state(session.state)))
    await client.delete(session)
    saved["manifest"]["root"] = str(project)
    async with await client.resume(client.deserialize_session_state(saved)) as resumed:
        assert (await resumed.read(Path("a/file"))).read() == b"kept"
    await client.delete(resumed)
    assert os.listdir(project) == ["README"]


async def test_resuming_in_a_project_keeps_the_users_edits(project, home):
    client = SandboxRunClient()
    manifest = Manifest(root=str(project), entries={"notes": File(content=b"first")})
    async with await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path=home / "s")
    ) as session:
        with pytest.raises(Refused, match="user"):
            await session.exec("true", user="other")
    (project / "notes").write_text("edited")
    async with await client.resume(session.state) as resumed:
        assert (await resumed.exec("cat notes README")).stdout == b"editedhello\n"
    await client.delete(resumed)
    assert (project / "notes").read_text() == "edited"


async def test_a_command_outlasts_its_call_and_takes_input(project):
    script = "test -t 0 && read word && echo got-$word; exit 3"
    async with await SandboxRunClient(working_dir=project).create() as session:
        update = await session.pty_exec_start(script, tty=True, yield_time_s=0)
        assert update.exit_code is None
        update = await session.pty_write_stdin(session_id=update.process_id, chars="it\n", yield_time_s=30)
        assert b"got-it" in update.output and (update.exit_code, update.process_id) == (3, None)
        assert (await session.pty_exec_start("sleep 600", yield_time_s=0)).process_id
