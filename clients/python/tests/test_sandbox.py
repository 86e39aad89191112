"""Commands, files, grants and work, through the client for threads."""

import inspect
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ENOENT, SECRET, eventually, has_sleeper, listed

import sandbox_run
from sandbox_run import CommandFailed, Conflict, FileError, NotRunning, Refused, Sandbox, TimedOut, TooLarge

HOSTILE = ["$(touch made)", "`touch made`", "; touch made", "-rf", "--", "a b\n'\"\\*", "~", "a:b", "\udcff"]


@pytest.fixture
def box(project):
    with Sandbox(profile="ci") as box:
        yield box


def test_a_command_has_input_output_and_a_status(box, project):
    (project / "sub").mkdir()
    result = box.shell('cat; printf "$A $PWD\\377" >&2; exit 3', input="é", cwd="sub", env={"A": "a=b"})
    assert (result.status, result.signal, result.ending, result.truncated) == (3, None, "exited", False)
    assert (result.stdout, result.stderr_bytes) == ("é", f"a=b {project}/sub".encode() + b"\xff")
    assert box.exec(["cat"]).stdout == ""
    assert box.exec(["cat"], input=b"\0\xff" * 2_000_000).stdout_bytes == b"\0\xff" * 2_000_000
    assert box.shell("kill -TERM $$").signal == signal.SIGTERM
    assert box.exec(["no-such-program"]).status == 127
    with pytest.raises(CommandFailed, match="status 4\nwhy") as failed:
        box.shell("echo why >&2; exit 4", check=True)
    assert pickle.loads(pickle.dumps(failed.value)).result.status == 4


def test_a_command_cannot_pose_as_a_timeout_or_as_the_runner(box):
    assert box.shell("exit 124", timeout=60).status == 124
    forged = '{"error": {"kind": "refused", "message": "x", "remedy": null, "errno": null}}'
    assert box.shell('echo "$LINE" >&2; exit 125', env={"LINE": forged}).status == 125
    assert box.shell("ls /proc/$$/fd", env={"A": "b"}).stdout.split() == ["0", "1", "2"]


def test_a_timeout_ends_the_command_and_keeps_its_output(box):
    with pytest.raises(TimeoutError) as timed_out:
        box.shell("echo early; sleep 600 & sleep 600", timeout=2)
    assert isinstance(timed_out.value, TimedOut) and timed_out.value.result.stdout == "early\n"
    eventually(lambda: not has_sleeper(box.name))


def test_output_is_cut_and_marked_and_not_held(box):
    tracemalloc.start()
    result = box.shell("head -c 200000000 /dev/zero; echo end >&2", max_output=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.stdout == "\0" * 1000 + "\n[sandbox-run: 199999000 more bytes were cut]\n"
    assert (result.truncated, result.stderr, result.status) == (True, "end\n", 0)
    assert peak < 2_000_000
    assert len(box.shell("head -c 17000000 /dev/zero").stdout_bytes.partition(b"\n")[0]) == 16 << 20
    assert not box.shell("printf abc", max_output=3).truncated


def test_streaming_goes_both_ways_before_the_end(box):
    with box.spawn(["sh", "-c", r"printf '\303'; read a; printf '\251'; read b; echo $a$b >&2"]) as process:
        chunks = iter(process)
        assert next(chunks) == ("stdout", b"\xc3", "")
        process.write("1\n")
        assert next(chunks) == ("stdout", b"\xa9", "é")
        process.write(b"2\n")
        assert process.wait().stderr == "12\n"


def test_leaving_a_process_or_killing_it_ends_the_command(box):
    with box.spawn(["sleep", "600"]):
        eventually(lambda: has_sleeper(box.name))
    eventually(lambda: not has_sleeper(box.name))
    for end, status in [(lambda it: it.kill(), 137), (lambda it: it.send_signal(signal.SIGTERM), 143)]:
        process = box.spawn(["sleep", "600"])
        eventually(lambda: has_sleeper(box.name))
        end(process)
        assert process.wait().status == status
        eventually(lambda: not has_sleeper(box.name))


def test_arguments_and_paths_meet_no_shell(box, project):
    assert box.exec(["printf", "%s\\0", *HOSTILE]).stdout_bytes == os.fsencode("\0".join([*HOSTILE, ""]))
    for name in HOSTILE:
        box.write(name, name)
        box.upload(name, "/tmp/.copy")
        (project / name).unlink()
        box.download("/tmp/.copy", name)
        assert box.read(name) == (project / name).read_bytes() == os.fsencode(name)
    assert not (project / "made").exists()
    with pytest.raises(TypeError, match="shell"):
        box.exec("echo hello")
    with pytest.raises(TypeError, match="timeut"):
        box.exec(["true"], timeut=1)
    for options in [{"env": {"A=B": "c"}}, {"env": {"A": "b\0C=d"}}, {"timeout": 0}, {"max_output": -1}]:
        with pytest.raises(ValueError):
            box.exec(["true"], **options)


def test_values_of_variables_stay_out_of_arguments(project):
    script = ["sh", "-c", "echo $A $B; cat"]
    with Sandbox(env={"set": {"A": SECRET}}) as box, box.spawn(script, env={"B": SECRET}) as process:
        assert next(iter(process)).text == f"{SECRET} {SECRET}\n"
        [runner] = json.loads(subprocess.check_output([sandbox_run.binary(), "ps", "--json"]))
        for pid in runner["pid"], process._child.process.pid:
            arguments = Path(f"/proc/{pid}/cmdline").read_text()
            assert "--json-errors" in arguments and SECRET not in arguments


def test_file_errors_have_pythons_classes(box, home):
    box.write("a/b/file", b"12345")
    assert box.read("a/b/file", max_bytes=5) == b"12345"
    box.exec(["ln", "-s", home / ".ssh/id_ed25519", "link"])
    for kind, call in [
        (FileNotFoundError, lambda: box.read(home / ".ssh/id_ed25519")),
        (FileError, lambda: box.read("link")),
        (IsADirectoryError, lambda: box.read("a")),
        (NotADirectoryError, lambda: box.write("a/b/file/below", "")),
        (PermissionError, lambda: box.write("/usr/new", "")),
        (TooLarge, lambda: box.read("a/b/file", max_bytes=4)),
    ]:
        with pytest.raises(kind) as error:
            call()
        assert isinstance(error.value, sandbox_run.SandboxError)


def test_errors_are_typed_and_carry_the_remedy(project):
    with pytest.raises(Refused, match="no profile called `deb`") as refused:
        Sandbox(profile="deb")
    assert "did you mean `dev`" in refused.value.remedy
    for options, complaint in [
        ({"paths": {"write": ["missing"]}}, "missing"),
        ({"paths": {"write": "a string"}}, "expected a sequence"),
        ({"netwrok": {}}, "unknown key `netwrok`"),
        ({"name": "--cow"}, "a name is"),
    ]:
        with pytest.raises(Refused, match=complaint):
            Sandbox(**options)
    with Sandbox(idle=0.05) as box:
        eventually(lambda: not listed("ps"))
        with pytest.raises(NotRunning):
            box.exec(["true"], max_output=0)
    box.close()
    with pytest.raises(NotRunning, match="closed"):
        box.read("README")


def test_closing_ends_a_command_that_another_thread_waits_for(box):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(box.exec, ["sh", "-c", "trap '' TERM; sleep 600"])
        eventually(lambda: has_sleeper(box.name))
        box.close()
        with pytest.raises(NotRunning):
            waiting.result()


def test_threads_share_a_sandbox_and_leak_no_descriptor(project):
    before = os.listdir("/proc/self/fd")
    # The thread that starts it ends first.
    with ThreadPoolExecutor(1) as starter:
        box = starter.submit(Sandbox).result()
    with box, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: box.write(f"new/deep/{n}", str(n)), range(24)))
        outputs = pool.map(lambda n: box.exec(["cat", f"new/deep/{n}"], env={"A": ""}).stdout, range(24))
        assert list(outputs) == [str(n) for n in range(24)]
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_a_grant_arrives_live_and_in_the_events(home, caplog):
    data = home / "data"
    data.mkdir()
    (data / "file").write_text("text")
    with ThreadPoolExecutor() as pool, Sandbox(events=True) as box:
        followed = pool.submit(lambda: [event["event"] for event in box.events(follow=True)])
        assert ENOENT in box.exec(["cat", data / "file"]).stderr
        box.grant(data, read_only=True)
        assert box.read(data / "file") == b"text"
        with pytest.raises(PermissionError):
            box.write(data / "file", "")
    assert sorted(followed.result()) == ["copy", "copy", "exec", "exec-exit", "exit", "grant", "start"]
    assert [event["event"] for event in box.events()] == followed.result()
    assert caplog.text == ""


def test_sandboxes_that_share_a_log_read_their_own_events(project):
    for word in "earlier", "later":
        with Sandbox(name="one", events="log") as one, Sandbox(name="one2", events="log") as two:
            one.exec(["echo", word])
            two.exec(["true"])
    assert [event["command"] for event in one.events() if event["event"] == "exec"] == [["echo", "later"]]


def test_work_is_held_back_until_it_is_applied(project):
    boxes = first, second, idle = [Sandbox(copy_on_write=True) for _ in range(3)]
    first.write("README", "first\n")
    second.write("README", "second\n")
    with pytest.raises(Refused, match="still running"):
        first.diff()
    for box in boxes:
        box.close()
    assert (project / "README").read_text() == "hello\n"
    assert "-hello\n+first\n" in first.diff()
    assert [(change["path"], change["insertions"]) for change in first.changes()] == [("README", 1)]
    assert (idle.diff(), idle.changes(), idle.apply()["applied"]) == ("", [], [])

    assert first.apply()["applied"] == [str(project / "README")]
    assert second.apply(check=True)["conflicts"]
    with pytest.raises(Conflict, match="README") as conflict:
        second.apply()
    assert not conflict.value.report["written"] and (project / "README").read_text() == "first\n"
    second.apply("README", theirs=True)
    assert (project / "README").read_text() == "second\n"
    with pytest.raises(Conflict):
        first.undo()
    second.undo()
    second.discard()
    assert (project / "README").read_text() == "first\n" and listed("runs") == []


def test_rescued_work_is_announced(project, caplog):
    with Sandbox() as box:
        box.write("/tmp/notes", "work\n")
    assert f"apply {box.name}" in caplog.text
    assert "+work" in box.diff()


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_program_leaves_no_sandbox_and_its_work_is_rescued(project, death):
    code = """if True:
        import signal
        from sandbox_run import Sandbox
        signal.signal(signal.SIGINT, signal.default_int_handler)
        box = Sandbox(name="orphan", copy_on_write=True)
        box.write("/tmp/notes", "rescued")
        box.write("README", "held back")
        print(flush=True)
        box.exec(["sleep", "600"])
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as program:
        assert program.stdout.readline()
        eventually(lambda: has_sleeper("orphan"))
        program.send_signal(death)
    eventually(lambda: listed("runs") == ["orphan"] and not listed("ps"))
    patch = subprocess.check_output([sandbox_run.binary(), "diff", "orphan"], text=True)
    assert "+rescued" in patch and "+held back" in patch


def test_inside_a_sandbox_it_starts_sub_agents(project):
    code = """if True:
        from sandbox_run import Refused, Sandbox
        with Sandbox(name="worker", copy_on_write=True, events=True) as worker:
            worker.write("README", "changed")
            print(worker.shell("cat README").stdout, open("README").read().strip())
        print(*sorted(event["event"] for event in worker.events(follow=True)))
        worker.apply()
        try:
            Sandbox(network={"mode": "host"})
        except Refused as error:
            print(error)
    """
    with Sandbox(profile="ci", name="team", events=True, paths={"read": [sys.prefix]}) as team:
        result = team.exec([sys.executable, "-c", code])
    assert result.stdout.startswith("changed hello\ncopy exec exec-exit exit start\n"), result
    assert "--net" in result.stdout
    assert (project / "README").read_text() == "changed"
    assert "team/worker" in {event["run"] for event in team.events()}


def test_requests_are_listed_and_answered(home):
    for name in "data", "other":
        (home / name).mkdir()
        (home / name / "file").write_text(name)
    ask = 'sandbox-run ask --grant-ro "$1" --why docs --wait 5m && cat "$1/file"'
    with Sandbox() as box, Sandbox() as bystander:
        arriving = box.requests(follow=True)
        with box.spawn(["sh", "-c", ask, "sh", home / "other"]) as asker:
            request = next(arriving)
            assert (request["target"], request["why"]) == (str(home / "other"), "docs")
            assert list(bystander.requests()) == []
            box.refuse(request, "not yours")
            refused = asker.wait()
        assert refused.status == 1 and "not yours" in refused.stdout + refused.stderr
        with box.spawn(["sh", "-c", ask, "sh", home / "data"]) as asker:
            box.approve(next(arriving))
            assert asker.wait().stdout.endswith("data")
    assert list(arriving) == []


def test_inside_a_sandbox_it_answers_its_sub_agents_requests(project):
    (project / "app").mkdir()
    (project / "docs").mkdir()
    code = """if True:
        import os
        from sandbox_run import Sandbox
        ask = ["sandbox-run", "ask", "--grant", os.path.abspath("docs"), "--wait", "5m"]
        with Sandbox(working_dir="app", inherit_grants="none") as worker, worker.spawn(ask) as asker:
            worker.approve(next(worker.requests(follow=True)))
            assert asker.wait().status == 0
            worker.write("../docs/file", "granted")
    """
    with Sandbox(profile="ci", paths={"read": [sys.prefix]}) as team:
        team.exec([sys.executable, "-c", code], timeout=120, check=True)
    assert (project / "docs/file").read_text() == "granted"


def test_a_host_is_allowed_and_denied_live(project):
    with socket.create_server(("127.0.0.1", 0)) as server, Sandbox(network={"mode": "proxy"}) as box:
        port = str(server.getsockname()[1])

        def connects():
            with ThreadPoolExecutor() as pool:
                client = pool.submit(box.exec, ["sandbox-run", "connect", "127.0.0.1", port])
                while not client.done():
                    if select.select([server], [], [], 0.05)[0]:
                        server.accept()[0].close()
            return client.result().status == 0

        assert not connects()
        box.allow_host(f"127.0.0.1:{port}")
        assert connects()
        box.deny_host(f"127.0.0.1:{port}")
        assert not connects()


def test_both_clients_have_the_same_methods():
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: inspect.signature(it).parameters for name, it in found if name[0] != "_" and name != "start"
        }

    assert methods(Sandbox) == methods(sandbox_run.AsyncSandbox)
    assert methods(sandbox_run.Process) == methods(sandbox_run.AsyncProcess)
