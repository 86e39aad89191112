"""Puts the binary in the wheel, as a script, so that starting it starts no Python.

SANDBOX_RUN_BIN names one that is already built. Otherwise cargo builds it, with the profile that
SANDBOX_RUN_CARGO_PROFILE names, by default `release`.
"""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def compile_binary(crate: Path) -> Path:
    if not shutil.which("cargo"):
        raise RuntimeError("building sandbox-run from source needs Rust's cargo; install a wheel instead")
    profile = os.environ.get("SANDBOX_RUN_CARGO_PROFILE", "release")
    build = ["cargo", "build", "--locked", "--profile", profile, "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output(build, cwd=crate).splitlines()
    return Path([path for line in lines if (path := json.loads(line).get("executable"))][-1])


def platform_tag(binary: Path) -> str:
    """By the newest version of glibc that the binary's symbols name. No installer knows a tag below 2.17."""
    versions = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", binary.read_bytes())]
    family = f"manylinux_2_{max(17, *versions)}" if versions else "linux"
    return f"{family}_{platform.machine()}"


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if platform.system() != "Linux":
            raise RuntimeError("sandbox-run runs on Linux alone")
        root = Path(self.root)
        crate = root / "rust" if (root / "rust").is_dir() else root.parent.parent
        given = os.environ.get("SANDBOX_RUN_BIN")
        binary = Path(given) if given else compile_binary(crate)
        found = subprocess.check_output([binary, "--version"], text=True).split()[-1]
        if found != self.metadata.version:
            raise RuntimeError(f"{binary} has version {found}, and pyproject.toml {self.metadata.version}")
        build_data["shared_scripts"][str(binary)] = "sandbox-run"
        build_data["extra_metadata"][str(crate / "LICENSE")] = "LICENSE"
        build_data.update(pure_python=False, tag=f"py3-none-{platform_tag(binary)}")
