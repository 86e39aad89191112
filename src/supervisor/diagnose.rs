//! Naming the obstacle when the kernel refuses a step, and its narrowest remedy.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::FileType;

use super::capacity;
use crate::error::{Error, Kind, error, reason};
use crate::paths::RealPath;
use crate::policy::places::Places;
use crate::policy::{Access, Policy, Verdict, environment};
use crate::spawner::program::candidates;
use crate::text::{quote, show};

fn sysctl(name: &str) -> Option<String> {
    let value = std::fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/"))).ok()?;
    Some(value.trim().to_owned())
}

/// Ubuntu lets a program without a profile make a user namespace, and then denies all use of it.
fn apparmor() -> Option<Error> {
    (sysctl("kernel.apparmor_restrict_unprivileged_userns")? == "1").then(|| {
        let program = std::env::current_exe().unwrap_or_default();
        error!("AppArmor keeps this program from using user namespaces").remedy(format!(
            "install the .deb, or allow it for this one program: put `abi <abi/4.0>, profile sandbox-run \"{}\" flags=(unconfined) {{ userns, }}` \
             in /etc/apparmor.d/sandbox-run, and load it with `apparmor_parser -r`",
            show(&program)
        ))
    })
}

fn container_filter() -> Option<Error> {
    let filtered = rustix::thread::secure_computing_mode()
        .is_ok_and(|mode| mode != rustix::thread::SecureComputingMode::Disabled);
    filtered.then(|| {
        error!("a seccomp filter around this process, probably a container's, forbids namespaces or mounts")
            .remedy("give the container a seccomp profile that allows clone, unshare, pivot_root, umount2 and the mount calls")
    })
}

/// Puts the cause and its remedy in place of the error of a step that failed, where they are known.
pub fn launch(error: Error, policy: &Policy) -> Error {
    let is_denied = matches!(error.errno, Some(libc::EPERM | libc::EACCES | libc::ENOSYS));
    match (error.kind, error.errno) {
        (Kind::Namespaces, Some(libc::EAGAIN)) => error,
        (Kind::FirstUse | Kind::ProcMount | Kind::OverlayMount | Kind::Mount, Some(libc::ENOSPC)) => {
            capacity::mounts(error)
        }
        (Kind::Namespaces, _) => or_weaker(namespaces(error.errno).unwrap_or(error)),
        (Kind::IdMap, _) => or_weaker(apparmor().unwrap_or_else(|| {
            error.remedy("/proc must be mounted writable, and a root caller needs CAP_SETFCAP")
        })),
        (Kind::FirstUse, _) if is_denied => apparmor().or_else(container_filter).map_or(error, or_weaker),
        (Kind::ProcMount, Some(libc::EPERM)) => or_weaker(
            error!("parts of /proc are masked, so the kernel will not mount a fresh one").remedy(
                "unmask it: Podman `--security-opt unmask=/proc/*`, Docker `--security-opt systempaths=unconfined`, \
                 Kubernetes `procMount: Unmasked`",
            ),
        ),
        (Kind::OverlayMount, Some(libc::EINVAL)) if policy.authority.depth > 0 => {
            error!("cannot mount an overlay on {} for a sub-agent's --cow", policy.authority.working_dir.value).remedy(
                "the kernel stacks only two overlays, and mounts none on a directory with a mount in it that a \
                 sandbox above the parent has made: give --cow to a sub-agent of the top-level run",
            )
        }
        (Kind::OverlayMount, Some(errno)) => {
            let (path, why) = (&policy.authority.working_dir.value, reason(io::Error::from_raw_os_error(errno)));
            error!("cannot mount an overlay on {path} for --cow: {why}").remedy(
                "it needs the overlay module, no mount below that directory, and XDG_STATE_HOME outside it, \
                 on a local file system that is no overlay",
            )
        }
        (Kind::Mount, Some(libc::EACCES)) => error
            .remedy("a sandbox has no capabilities, even for root: make the path accessible to the caller's own user"),
        _ => error,
    }
}

fn namespaces(errno: Option<i32>) -> Option<Error> {
    let limit = capacity::NAMESPACES.map(|(name, _)| name);
    match errno {
        Some(libc::ENOSPC) => Some(match limit.iter().find(|name| sysctl(name).as_deref() == Some("0")) {
            Some(name) => error!("namespaces are turned off by the sysctl {name}")
                .remedy(format!("have {name} raised above 0")),
            None => capacity::namespaces(),
        }),
        Some(libc::EPERM) if sysctl("kernel.unprivileged_userns_clone").as_deref() == Some("0") => Some(
            error!(
                "user namespaces are kept from ordinary users by the sysctl kernel.unprivileged_userns_clone"
            )
            .remedy("have it set to 1"),
        ),
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => container_filter().or_else(apparmor),
        _ => None,
    }
}

fn or_weaker(error: Error) -> Error {
    error.alternative("or use the weaker mode that needs no namespaces: --isolation landlock")
}

/// Why the command could not be exec'd, looking from outside the sandbox.
pub fn exec(name: &OsStr, errno: i32, policy: &Policy, places: &Places) -> Error {
    let why = if errno == libc::ENOENT {
        "not found".to_owned()
    } else {
        reason(io::Error::from_raw_os_error(errno))
    };
    missing_program(name, policy, places).unwrap_or_else(|| error!("cannot run `{}`: {why}", show(name)))
}

/// What the command, or its `#!` interpreter, or that one's, lacks inside the sandbox.
pub fn missing_program(name: &OsStr, policy: &Policy, places: &Places) -> Option<Error> {
    let (what, remedy) = search(name, policy, places)?;
    let error = error!("cannot run `{}`: {what}", show(name));
    Some(remedy.into_iter().fold(error, |error, remedy| error.remedy(format!("allow it with: {remedy}"))))
}

/// The same, with the flags that would show it.
pub fn lack_of(name: &OsStr, policy: &Policy, places: &Places) -> Option<(String, String)> {
    search(places.argument(name.as_ref()).as_os_str(), policy, places)
        .and_then(|(what, remedy)| Some((what, remedy?)))
}

fn search(name: &OsStr, policy: &Policy, places: &Places) -> Option<(String, Option<String>)> {
    let search_path = environment::build(policy, &RealPath::new("/")).remove(OsStr::new("PATH"))?.value;
    let mut wanted = name.to_owned();
    for _ in 0..4 {
        let traces = candidates(&wanted, &search_path)
            .into_iter()
            .map(|path| places.tracer.trace(&policy.authority.working_dir.value, path));
        let found = traces.filter(|trace| matches!(trace.found, Ok(FileType::RegularFile)));
        let judged = found.map(|trace| {
            (trace.real.clone(), trace.into_route().find_map(|path| obstacle(&path, policy, places)))
        });
        // The first that is in view is the one that runs.
        match judged.min_by_key(|(_, obstacle)| obstacle.is_some()) {
            Some((program, None)) => wanted = interpreter(&program)?,
            Some((_, Some((what, remedy)))) => return Some((what, Some(remedy))),
            None => {
                return (wanted != name)
                    .then(|| (format!("its interpreter {} does not exist", show(&wanted)), None));
            }
        }
    }
    None
}

fn obstacle(path: &RealPath, policy: &Policy, places: &Places) -> Option<(String, String)> {
    match policy.verdict(path) {
        Verdict::Hidden(at, _) => Some((format!("{path} is hidden"), format!("--unhide {}", quote(&**at)))),
        Verdict::Outside | Verdict::Private(_) if !policy.authority.links.contains_key(path) => {
            // A program in `bin` usually needs what lies beside that directory too.
            let directory = path.join("..");
            let wider = [directory.join(".."), directory.clone()]
                .into_iter()
                .skip(usize::from(!directory.ends_with("bin")));
            let (key_stores, _) = places.key_stores();
            let harmless = |path: &RealPath| {
                places.sensitivity(path, &key_stores).is_none()
                    && !key_stores.iter().any(|store| store.starts_with(path))
            };
            let grant = wider.into_iter().find(harmless).unwrap_or_else(|| path.clone());
            Some((format!("{path} is outside the sandbox"), places.flag_for(&grant, Access::Read)))
        }
        _ => None,
    }
}

fn interpreter(script: &Path) -> Option<OsString> {
    let mut head = Vec::new();
    std::fs::File::open(script).ok()?.take(256).read_to_end(&mut head).ok()?;
    let line = head.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    let first = words.next()?;
    let through_env = first
        .ends_with(b"/env")
        .then(|| words.find(|word| !word.starts_with(b"-") && !word.contains(&b'=')))
        .flatten();
    Some(OsStr::from_bytes(through_env.unwrap_or(first)).to_owned())
}
