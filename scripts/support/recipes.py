"""How scripts/compare sets each sandbox up: its plain form, and its documented setting for each probe.

The plain form has a writable project and no network. A function returns the command that comes before a probe's
own, or None if the tool has no setting for that probe.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .peers import SYSTEM
from .scratch import Scratch

HOST, ADDRESS = "allowed.test", "192.0.2.1"
TRUST_STORE = "/etc/ssl/certs/ca-certificates.crt"
UDP_PORT = 9000
PLAIN = "plain"


@dataclass(frozen=True)
class Setting:
    scratch: Scratch
    program: str
    project: Path
    name: str

    def save(self, file: str, text: str) -> str:
        """Writes a file of settings, under a name that the sandbox inside another does not share."""
        name = f"{self.project.name}-{file}"
        return str(self.scratch.write(self.scratch.home / "settings", {name: text}) / name)

    @property
    def cache(self) -> str:
        return str(self.scratch.home / "cache")


def merged(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    inner = {key: merged(base[key], more[key]) for key in more if isinstance(base.get(key), dict)}
    return base | more | inner


def sandbox_run(it: Setting) -> list[str] | None:
    credential = {"network": {"mode": "proxy"}, "credentials": [{"host": HOST, "env": "API_TOKEN"}]}
    flags = {
        PLAIN: [],
        "dotenv": ["--hide", ".env"],
        "host": ["--allow-host", HOST],
        "no_proxy": ["--allow-host", HOST],
        "udp": ["--allow-host", f"{ADDRESS}:{UDP_PORT}"],
        "method": ["--allow-request", f"GET {HOST}/**"],
        "credential": ["--policy", json.dumps(credential)],
        "discard": ["--cow"],
        "nested": [],
        "inner": ["--fence", "."],
        "link": ["--isolation", "landlock", "--grant", it.cache],
        "no_userns": ["--isolation", "landlock"],
        "memory": ["--memory", "100M"],
    }.get(it.name)
    return None if flags is None else [it.program, "-p", "ci", *flags, "--"]


def nono(it: Setting) -> list[str] | None:
    def denied(path: str) -> dict[str, Any]:
        return {"security": {"capability_elevation": True}, "filesystem": {"deny": [f"$WORKDIR/{path}"]}}

    def network(**keys: Any) -> dict[str, Any]:
        return {"network": {"block": False, **keys}}

    route = {"upstream": f"https://{HOST}", "credential_key": "env://API_TOKEN", "env_var": "API_TOKEN"}
    profiles: dict[str, dict[str, Any]] = {
        PLAIN: {},
        "variable": {"environment": {"allow_vars": ["PATH", "HOME"]}},
        "dotenv": denied(".env"),
        "hook": denied(".git/hooks"),
        "commit": {"groups": {"include": ["git_config"]}},
        "socket": {"linux": {"af_unix_mediation": "pathname"}},
        "host": network(allow_domain=[HOST]),
        "no_proxy": network(allow_domain=[HOST]),
        "udp": network(allow_domain=[HOST, ADDRESS]),
        "method": network(allow_domain=[{"domain": HOST, "endpoints": [{"method": "GET", "path": "/**"}]}]),
        "credential": network(credentials=["api"], custom_credentials={"api": route}),
        "discard": {},
        "nested": {
            "filesystem": {"read": [str(Path(it.program).parent), "$HOME/settings", "$HOME/.config/nono"]}
        },
        "inner": {},
        "link": {"filesystem": {"allow": [it.cache]}},
        "memory": {},
    }
    if it.name not in profiles:
        return None
    plain = {"extends": "default", "meta": {"name": "compare"}, "network": {"block": True}}
    profile = it.save("nono.json", json.dumps(merged(plain, profiles[it.name])))
    flags = {"discard": ["--rollback", "--no-rollback-prompt"], "memory": ["--memory", "100M"]}.get(
        it.name, []
    )
    # `wrap` needs no state directory, which a sandbox cannot be given.
    verb = "wrap" if it.name == "inner" else "run"
    return [it.program, verb, "--silent", "--profile", profile, "--allow", str(it.project), *flags, "--"]


def sandlock(it: Setting) -> list[str] | None:
    intercept = ["--http-inject-ca", TRUST_STORE, "--http-allow", f"GET {HOST}/*"]
    flags = {
        PLAIN: [],
        "variable": ["--clean-env"],
        "dotenv": ["--fs-deny", str(it.project / ".env")],
        "hook": ["--fs-deny", str(it.project / ".git/hooks")],
        "commit": ["-r", str(it.scratch.home / ".gitconfig")],
        "host": ["--net-allow", f"{HOST}:443"],
        "no_proxy": ["--net-allow", f"{HOST}:443"],
        "udp": ["--net-allow", f"udp://{ADDRESS}:{UDP_PORT}"],
        "method": intercept,
        "credential": [
            *intercept,
            "--credential",
            "api=env:API_TOKEN",
            "--http-auth",
            f"GET {HOST}/* bearer api",
        ],
        "discard": ["--dry-run", "--workdir", str(it.project)],
        "nested": ["-r", str(Path(it.program).parent)],
        "inner": ["--no-supervisor"],
        "link": ["-w", it.cache],
        "memory": ["--max-memory", "100M"],
    }.get(it.name)
    system = [word for name in [*SYSTEM, "/dev/urandom"] for word in ("-r", name)] + ["-w", "/dev/null"]
    return None if flags is None else [it.program, "run", *system, "-w", str(it.project), *flags, "--"]


def srt(it: Setting) -> list[str] | None:
    project = str(it.project)
    # It refuses a name that leads to one of this machine's addresses, unless that is listed too.
    allowed = {"network": {"allowedDomains": [HOST, ADDRESS]}}
    masked = {"envVars": [{"name": "API_TOKEN", "mode": "mask", "injectHosts": [HOST]}]}
    settings: dict[str, dict[str, Any]] = {
        PLAIN: {},
        "key": {"filesystem": {"denyRead": ["~/.ssh"]}},
        "home": {"filesystem": {"denyRead": ["~"], "allowRead": [project]}},
        "variable": {"credentials": {"envVars": [{"name": "API_TOKEN", "mode": "deny"}]}},
        "dotenv": {"filesystem": {"denyRead": [f"{project}/.env"]}},
        "host": allowed,
        "no_proxy": allowed,
        "udp": allowed,
        "credential": merged(allowed, {"network": {"tlsTerminate": {}}, "credentials": masked}),
        "nested": {"network": {"allowAllUnixSockets": True}, "filesystem": {"allowWrite": [project, "/tmp"]}},
        "inner": {"enableWeakerNestedSandbox": True},
        "link": {"filesystem": {"allowWrite": [project, it.cache]}},
        "no_userns": {"enableWeakerNestedSandbox": True},
    }
    if it.name not in settings:
        return None
    plain = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [project], "denyWrite": []},
    }
    return [it.program, "--settings", it.save("srt.json", json.dumps(merged(plain, settings[it.name]))), "--"]


def codex(it: Setting) -> list[str] | None:
    files, in_project = (
        "[permissions.compare.filesystem]\n",
        '[permissions.compare.filesystem.":workspace_roots"]\n',
    )
    # It refuses a name that leads to an address that is not public, unless local ones are allowed.
    network = (
        "[features]\nnetwork_proxy = true\n[permissions.compare.network]\nenabled = true\n"
        f'allow_local_binding = true\ndomains = {{ "{HOST}" = "allow", "{ADDRESS}" = "allow" }}\n'
    )
    only_core = '[shell_environment_policy]\ninherit = "core"\n'
    login = (
        "mitm.hooks.api = "
        f'{{ host = "{HOST}", methods = ["GET"], path_prefixes = ["/"], action = ["login"] }}\n'
        "mitm.actions.login.inject_request_headers = "
        '[{ name = "authorization", secret_env_var = "API_TOKEN", prefix = "Bearer " }]\n'
    )
    config = {
        PLAIN: "",
        "key": f'{files}"~/.ssh" = "deny"',
        "home": f'{files}":root" = "deny"\n":minimal" = "read"\n"{Path(it.program).parent.parent}" = "read"',
        "variable": only_core,
        "dotenv": f'{in_project}".env" = "deny"',
        "commit": f'{in_project}".git" = "write"',
        "host": network,
        "no_proxy": network,
        "udp": network,
        "method": f'{network}mode = "limited"',
        "credential": network + login + only_core,
        "nested": f'{files}"~/.codex" = "write"',
        "no_userns": "[features]\nuse_legacy_landlock = true",
        "link": f'{files}"{it.cache}" = "write"',
    }.get(it.name)
    if config is None:
        return None
    name = it.project.name
    text = f'default_permissions = "compare"\n[permissions.compare]\nextends = ":workspace"\n{config}\n'
    it.scratch.write(it.scratch.home / ".codex", {f"{name}.config.toml": text})
    flags = ["--transparent-tcp"] if it.name == "no_proxy" else []
    return [it.program, "sandbox", "--profile", name, "--permission-profile", "compare", *flags, "--"]


Recipe = Callable[[Setting], list[str] | None]
RECIPES: dict[str, Recipe] = {
    "sandbox-run": sandbox_run,
    "nono": nono,
    "sandlock": sandlock,
    "srt": srt,
    "codex": codex,
}
