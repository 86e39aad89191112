//! From a plan to a running command.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Instant;

use caps::Capability::{CAP_NET_ADMIN, CAP_NET_BIND_SERVICE};

use super::bounds::Bounds;
use super::children::Children;
use super::command::fork_with;
use super::grants::Grants;
use super::guards::Guards;
use super::inputs::Input;
use super::listeners::Listeners;
use super::namespaces::{Prepared, make_network};
use super::service::Sandbox;
use super::{Config, Parent};
use crate::confine::landlock::Ruleset;
use crate::error::{Cannot, Kind, Result, error};
use crate::mounts::builder::Builder;
use crate::mounts::calls::{new_proc, open};
use crate::mounts::files::create;
use crate::paths::RealPath;
use crate::protocol::blob;
use crate::protocol::call::{Description, Side};
use crate::protocol::channel::Channel;
use crate::protocol::job::{Attached, Descriptors, Launch};
use crate::protocol::log::{self, Entry, Logs};
use crate::protocol::messages::{Ending, Event, Order};
use crate::protocol::plan::{Access, Rights, Step};
use crate::sys::terminal::Pty;
use crate::sys::{self, signal};

/// Returns the sandbox, or how it ended before its command could run.
pub fn launch(
    config: Config,
    supervisor: &Channel,
    prepared: Result<Prepared>,
    parent: Option<Parent<'_>>,
    logs: &mut Logs,
) -> Result<Result<Sandbox, Ending>> {
    // Even after a failure, which is thus told to a supervisor that is ready to hear it.
    let Some((Order::Launch, fds)) = supervisor.wait(None) else { return Ok(Err(Ending::Abandoned)) };
    let (began, mut fds) = (Instant::now(), fds.into_iter());
    let (request, policy) = fds.next().zip(fds.next()).ok_or_else(|| error!("the request is empty"))?;
    let launch: Launch = blob::unpack(&request).cannot("read the request")?;
    let (plan, above) = (&launch.plan, parent.as_ref().map(|parent| parent.bounds));
    let mut bounds = Bounds::new(plan, parent.as_ref())?;
    let deadline = log::deadline(plan.timeout);
    if let Some(Parent { name, logs: above, .. }) = &parent {
        blob::check(&policy).cannot("read the request")?;
        *logs =
            above.branch(&Entry::Start((*name).to_owned()), &[request.as_fd(), policy.as_fd()], deadline)?;
    }
    let mut limiter =
        parent.as_ref().and_then(|parent| parent.limiter).map(Channel::try_clone).transpose()?;
    let mut inbox = parent.as_ref().and_then(|parent| parent.inbox).map(Channel::try_clone).transpose()?;
    plan.limits.iter().try_for_each(|limits| enter_cgroup(limiter.as_ref(), limits, supervisor, deadline))?;
    let Prepared { mut ruleset, outside, view, has_network } = prepared?;

    let (mut descriptors, mut inputs) = (Descriptors::new(), Vec::new());
    let (mut listeners, mut trees) = (Listeners::default(), Vec::new());
    for attached in &launch.attached {
        match (attached, fds.next()) {
            (Attached::Descriptor(number, path), Some(mut fd)) => {
                // Now, because an overlay may be about to cover the file.
                inputs.extend(path.as_ref().and_then(|path| Input::confine(&mut fd, &outside, path)));
                descriptors.push((*number, fd));
            }
            (Attached::Log, Some(fd)) => logs.add(Channel(fd))?,
            (Attached::Listener, Some(fd)) if parent.is_none() => listeners.add(fd, Side::Above),
            (Attached::Limiter, Some(fd)) if parent.is_none() => limiter = Some(Channel(fd)),
            (Attached::Inbox, Some(fd)) if parent.is_none() => inbox = Some(Channel(fd)),
            (Attached::Tree(path), Some(fd)) if parent.is_none() => trees.push((path.clone(), fd)),
            _ => return Err(error!("the request is malformed")),
        }
    }

    let (view, listener) = view.unzip();
    (view.is_some() && plan.own_network && !has_network).then(make_network).transpose()?;
    // It works while we mount.
    let network = || {
        let proc =
            parent.as_ref().map_or_else(|| open(&outside, &RealPath::new("/proc")), |it| it.proc.try_clone());
        let proc = proc.cannot("open /proc")?;
        let set_up = |ours: &Channel| (config.network)(ours, supervisor, plan, &proc);
        fork_with(&[CAP_NET_ADMIN, CAP_NET_BIND_SERVICE], &[supervisor.as_raw_fd(), proc.as_raw_fd()], set_up)
    };
    let network = (view.is_some() && plan.proxy_ports.is_some()).then(network).transpose()?;
    let mut guards = Guards::default();
    if let Some(view) = &view {
        let mut builder = Builder::new(view, &view.root, &outside);
        (builder.trees, builder.tmpfs_bytes) = (trees, Some(bounds.tmpfs_bytes));
        for step in &plan.steps {
            if let Some(mount) = builder.take(step)?
                && let Some(rights) = bounds.rule(step, &mount, &outside, above)?
            {
                ruleset.allow(mount.as_fd(), rights)?;
            }
        }
        view.enter().cannot("switch to the sandbox's root")?;
        guards.add(&plan.guards, view)?;
        above.iter().try_for_each(|above| guards.inherit(&above.guards, view))?;
    } else {
        plan.steps.iter().try_for_each(|step| take_on_host(step, &outside, &mut ruleset))?;
    }
    listener.into_iter().for_each(|listener| listeners.add(listener, Side::Inside));
    let proxy = network.map(wait_for_network).transpose()?;
    let mounted = began.elapsed();

    descriptors.iter().for_each(|(_, fd)| ruleset.allow_reopening(fd.as_fd()));
    let pty = launch.job.terminal.as_ref().map(|spec| Pty::open(spec, &mut descriptors));
    let pty = pty.transpose().cannot_at(Kind::Terminal, "open a terminal")?;
    pty.iter().try_for_each(|pty| ruleset.allow(pty.follower.as_fd(), Rights::Use))?;
    // We were forked with what our supervisor ignores, and sub-agents must not inherit that.
    launch.job.inheritance.ignored.iter().for_each(|number| sys::signal::set_ignored(number, false));
    // SIGIO is for the guards.
    let signals = signal::Queue::new(signal::Set::ALL.without(&[libc::SIGIO])).cannot("receive signals")?;
    // The supervisor has been writing the run's record meanwhile.
    let Some((Order::Ready, _)) = supervisor.wait(None) else { return Ok(Err(Ending::Abandoned)) };
    let notes = logs.confirm(deadline)?;
    if !notes.is_empty() {
        tell(supervisor, &Event::Logging, &notes)?;
    }
    // The host may have replaced a guarded file since it was covered.
    view.iter().try_for_each(|view| guards.check(view).map(drop))?;

    let ((spawner, calls), (leader, terminal)) =
        (Channel::pair()?, pty.map(|pty| (pty.leader, pty.follower)).unzip());
    let own_proc = || bounds.brokered.as_ref().map(|_| new_proc(Access::Write));
    let proc = parent.as_ref().map(|it| it.proc.try_clone()).or_else(own_proc).transpose();
    let mut sandbox = Sandbox {
        children: Children::new(proc.cannot("keep /proc")?, limiter, inbox),
        grants: Grants::new(plan),
        description: Description::new(&launch.profiles, &plan.working_dir, &launch.job.argv),
        parent: parent.map(|parent| parent.init.try_clone()).transpose()?,
        spawner: Some(spawner),
        command: None,
        config,
        bounds,
        launch,
        policy,
        view,
        ruleset,
        guards,
        signals,
        terminal,
        inputs,
        proxy,
        listeners,
    };
    // A sandbox with no command is one that lasts, and the spawner would keep a copy of our free pages too.
    sandbox.launch.job.argv.is_empty().then(sys::process::trim_heap);
    tell(supervisor, &Event::Starting, &[] as &[OwnedFd])?;
    match sandbox.spawn(supervisor, logs, &calls, Some(&descriptors))? {
        Ok(command) => sandbox.command = Some(command),
        // It has no first command.
        Err(Ending::Exited(_)) => {}
        Err(ending) => return Ok(Err(ending)),
    }
    let ends: Vec<_> = leader.iter().chain(&sandbox.terminal).collect();
    tell(supervisor, &Event::Started(mounted), &ends).map(|()| Ok(sandbox))
}

pub fn tell(supervisor: &Channel, event: &Event, fds: &[impl AsFd]) -> Result<()> {
    supervisor.send(event, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()).cannot("reach the supervisor")
}

/// Returns the channel on which the proxy asks the spawner for sockets.
fn wait_for_network((pid, channel): (rustix::process::Pid, Channel)) -> Result<Channel> {
    let _ = rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty());
    let (done, _) = channel.wait::<Result<()>>(None).ok_or_else(|| error!("cannot set the network up"))?;
    done.map(|()| channel)
}

/// The limiter moves us. It knows us by the connection that we make.
fn enter_cgroup(
    limiter: Option<&Channel>,
    limits: &[u8],
    supervisor: &Channel,
    deadline: Instant,
) -> Result<()> {
    let (ours, theirs) = Channel::pair()?;
    let _ = limiter.map(|limiter| limiter.send(&limits, &[theirs.as_fd()]));
    drop(theirs);
    let silent = || error!("the top-level runner has not answered the request for limits");
    let (moved, fds) = ours.wait::<Result<()>>(Some(deadline)).ok_or_else(silent)?;
    moved.and_then(|()| tell(supervisor, &Event::Limited, &fds))
}

/// With Landlock alone, a step is a rule on a path of the host's, or makes a file in the run's directory.
fn take_on_host(step: &Step, root: &OwnedFd, ruleset: &mut Ruleset) -> Result<()> {
    let open = |path: &RealPath| match open(root, path) {
        // A root parent's filter denies the call that follows no links. Its Landlock rules bound us instead.
        Err(cause) if cause.raw_os_error() == Some(libc::ENOSYS) => {
            Ok(rustix::fs::open(&**path, rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC, 0.into())?)
        }
        opened => opened,
    };
    let action = format_args!("set up {} in the sandbox", step.path);
    match step.rule {
        Some(rights) => ruleset.allow(open(&step.path).cannot_at(Kind::Mount, action)?.as_fd(), rights),
        None => open(&step.path.join(".."))
            .and_then(|parent| create(&parent, step))
            .cannot_at(Kind::Mount, action),
    }
}
