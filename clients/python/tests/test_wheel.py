"""The wheel, installed outside the checkout, where no cargo is on PATH."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import ENOENT, SECRET

import sandbox_run

TOOLS = Path(sys.executable).parent
# A copy of those of the checkout's files that the tests read.
ROOT = Path(__file__).parents[3]


def output_of(*command, **options):
    done = subprocess.run(command, text=True, capture_output=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def wheel(project):
    assert not shutil.which("cargo") and "SANDBOX_RUN_BIN" not in os.environ
    return Path(os.environ["SANDBOX_RUN_WHEEL"])


@pytest.fixture
def python(wheel, project):
    """Of a new environment in the project, as most people have it, with nothing but the wheel."""
    output_of(sys.executable, "-m", "venv", "--without-pip", ".venv")
    output_of(TOOLS / "pip", "--python", ".venv/bin/python", "install", "--no-index", wheel)
    return project / ".venv/bin/python"


def test_it_runs_on_the_glibc_that_the_manual_states(wheel):
    assert wheel.name.endswith(f"-py3-none-manylinux_2_17_{os.uname().machine}.whl")
    assert "glibc 2.17" in (ROOT / "docs/python.md").read_text()
    needs = output_of("readelf", "--wide", "--dynamic", "--version-info", sandbox_run.binary())
    versions = re.findall(r"Name: (\S+)", needs)
    assert versions and all(re.fullmatch(r"GLIBC_2\.([2-9]|1[0-7])(\.\d+)?", name) for name in versions), (
        versions
    )
    libraries = re.findall(r"Shared library: \[([a-z]+)", needs)
    assert "libc" in libraries and set(libraries) <= {"libc", "libdl", "libpthread", "ld"}


def test_it_needs_nothing_but_for_its_extras(wheel):
    with zipfile.ZipFile(wheel) as files:
        [metadata] = [files.read(name).decode() for name in files.namelist() if name.endswith("/METADATA")]
        assert "sandbox_run/py.typed" in files.namelist()
    needs = re.findall(r"Requires-Dist: (.*)", metadata)
    assert len(needs) == 4 and all("extra ==" in need for need in needs)


def test_the_example_runs_two_confined_workers(python, project):
    example = ROOT / "examples/workers.py"
    assert len(example.read_text().splitlines()) == 10
    output = output_of(python, example)
    assert f"api.txt: {ENOENT}" in output and f"id_ed25519: {ENOENT}" in output and SECRET not in output
    assert "+GET /users" in output and "+<h1>Users</h1>" in output
    assert (project / "api.txt").read_text() == "GET /users\n" and (project / "web.html").exists()


def test_the_manuals_examples_run(python, project):
    pages = [(ROOT / page).read_text() for page in ("README.md", "docs/python.md")]
    examples = [example for page in pages for example in re.findall(r"(?s)```python\n(.*?)```", page)]
    assert len(examples) >= 3
    (project.parent / "lib").mkdir()
    for example in examples:
        output_of(python, "-c", example)


def test_a_command_cannot_change_what_its_caller_runs_next(python):
    code = """if True:
        import sys, sandbox_run
        with sandbox_run.Sandbox(flags=sys.argv[1:]) as box:
            for path in sandbox_run.binary(), sandbox_run.__file__:
                print(box.shell('cp "$FILE" new && mv new "$FILE"', env={"FILE": path}).status)
    """
    assert output_of(python, "-c", code).split() == ["1", "1"]
    assert output_of(python, "-c", code, "--unprotect=.venv").split() == ["0", "0"]


def test_uvx_and_an_installation_with_target_find_the_binary(wheel, home):
    command = ["sandbox-run", "--", "sh", "-c", "cat README ~/.ssh/id_ed25519 2>&1; true"]
    output = output_of(TOOLS / "uvx", "--offline", "--python", sys.executable, "--from", wheel, *command)
    assert "hello" in output and ENOENT in output
    output_of(TOOLS / "pip", "install", "--no-index", "--target", home / "packages", wheel)
    code = "import sandbox_run; print(sandbox_run.binary())"
    assert (
        output_of(sys.executable, "-S", "-c", code, cwd=home / "packages")
        == f"{home}/packages/bin/sandbox-run\n"
    )
