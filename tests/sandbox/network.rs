//! `--net` decides what the command can connect to, and the host's sockets stay out of reach.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::chown;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::support::*;

const REFUSED: &str = "Connection refused";

/// Python that connects to `address`.
fn connect(family: &str, address: &str) -> String {
    format!("from socket import *; socket({family}).connect({address})")
}

fn listen_at(s: &Scratch, path: &str) -> (UnixListener, String) {
    let path = s.path(path);
    let listener = UnixListener::bind(&path).unwrap();
    chown(&path, Some(s.uid), Some(s.gid)).unwrap();
    (listener, connect("AF_UNIX", &format!("'{path}'")))
}

#[track_caller]
fn assert_stated_gap(s: &Scratch, flags: &str, name: &str) {
    let plan = s.json(&format!("explain --json {flags}"));
    assert_eq!(entry(&plan["gaps"], "name", name)["accepted"], true);
}

#[test]
fn a_host_server_is_reachable_only_on_the_host_network() {
    each_caller(|s| {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        let code = connect("AF_INET", &format!("('127.0.0.1', {port})"));
        for flags in ["", "-p fleet", "-p ci --net host"] {
            s.python(flags, &code).run().succeeds();
        }
        for flags in ["--net none", "-p base", "-p ci", "-p review"] {
            s.python(flags, &code).run().fails_with(REFUSED);
        }
    });
}

#[test]
fn no_network_still_has_a_loopback_of_its_own() {
    each_caller(|s| {
        let code = "from socket import *
server = create_server(('127.0.0.1', 0))
create_connection(server.getsockname()).send(b'hello')
print(server.accept()[0].recv(5).decode())";
        s.python("--net none", code).run().prints("hello");
        s.sh("--net none", "grep -v -e ^Iface -e ^lo /proc/net/route | wc -l").run().prints("0");
    });
}

#[test]
fn a_host_abstract_socket_is_out_of_reach_or_a_stated_gap() {
    each_caller(|s| {
        let name = s.path("bus");
        let address = SocketAddr::from_abstract_name(&name).unwrap();
        let _server = UnixListener::bind_addr(&address).unwrap();
        let code = connect("AF_UNIX", &format!(r"'\0{name}'"));
        s.bare(PYTHON).args(["-c", &code]).run().succeeds();
        s.python("--net none", &code).run().fails_with(REFUSED);
        if s.landlock_abi() >= 6 {
            s.python("--net host", &code).run().fails_with(EPERM);
        } else {
            assert_stated_gap(s, "--net host", "abstract-sockets");
        }
    });
}

#[test]
fn a_host_socket_outside_the_view_is_out_of_reach() {
    each_caller(|s| {
        let (_server, code) = listen_at(s, "~/daemon.sock");
        s.bare(PYTHON).args(["-c", &code]).run().succeeds();
        s.python("", &code).run().fails_with(ENOENT);
    });
}

#[test]
fn a_host_socket_in_a_read_grant_is_out_of_reach_or_a_stated_gap() {
    each_caller(|s| {
        s.mkdir("~/run");
        let (_server, code) = listen_at(s, "~/run/daemon.sock");
        s.bare(PYTHON).args(["-c", &code]).run().succeeds();
        if s.landlock_abi() >= 9 {
            s.python("--grant-ro ~/run", &code).run().fails_with(EACCES);
        } else {
            assert_stated_gap(s, "--grant-ro ~/run", "pathname-sockets");
        }
    });
}

#[test]
fn the_commands_own_unix_sockets_work() {
    each_caller(|s| {
        let code = r"from socket import *
for address in ['own.sock', '/tmp/.own.sock', '']:
    server = socket(AF_UNIX)
    server.bind(address)
    server.listen()
    socket(AF_UNIX).connect(server.getsockname())
    print('connected')";
        s.python("", code).run().prints(&"connected\n".repeat(3));
    });
}
