//! What language runtimes take for granted works, even with no network.

use crate::support::*;

#[test]
fn asyncio_runs_a_child_process() {
    each_caller(|s| {
        let code = "import asyncio
async def main():
    child = await asyncio.create_subprocess_exec('cat', stdin=-1, stdout=-1)
    output, _ = await child.communicate(b'hello')
    print(await asyncio.to_thread(output.decode), child.returncode)
asyncio.run(main())";
        s.python("--net none", code).run().prints("hello 0").is_quiet();
    });
}

#[test]
fn node_talks_to_a_forked_child() {
    each_caller(|s| {
        s.write("child.js", "process.once('message', n => process.send(n + 1));");
        s.write(
            "parent.js",
            "const child = require('child_process').fork('child.js', { silent: true });
             child.on('message', n => console.log(n)).send(41);",
        );
        s.runner("--net none -- node parent.js").run().prints("42").is_quiet();
    });
}

#[test]
fn the_calls_behind_tokios_child_processes_work() {
    each_caller(|s| {
        let code = "import os, select, socket
socket.socketpair()
os.eventfd(0)
child = os.pidfd_open(os.posix_spawn('/bin/sh', ['sh', '-c', 'exit 7'], {}))
reactor = select.epoll()
reactor.register(child)
reactor.poll()
print(os.waitid(os.P_PIDFD, child, os.WEXITED).si_status)";
        s.python("--net none", code).run().prints("7");
    });
}

#[test]
fn a_python_process_pool_works() {
    each_caller(|s| {
        let code = "import multiprocessing
for method in ['fork', 'spawn', 'forkserver']:
    with multiprocessing.get_context(method).Pool(2) as pool:
        print(sum(pool.map(abs, [-1, -2, -3])))";
        s.python("--net none", code).run().prints("6\n6\n6").is_quiet();
    });
}

#[test]
fn a_grandchild_reads_its_own_maps() {
    each_caller(|s| {
        s.sh("", "sh -c 'cat /proc/self/maps; :'; :").run().shows("[stack]").is_quiet();
    });
}

#[test]
fn a_grandchild_opens_a_new_pty() {
    each_caller(|s| {
        s.write("open.py", "import pty; pty.spawn(['sh', '-c', 'tty > /dev/tty'])");
        s.sh("", &format!("sh -c '{PYTHON} open.py; :'; :")).run().shows("/dev/pts/").is_quiet();
    });
}

#[test]
fn process_substitution_works() {
    each_caller(|s| {
        s.sh("", "bash -c 'cat <(echo hello)'").run().prints("hello");
    });
}

#[test]
fn a_program_built_in_a_temporary_directory_runs() {
    each_caller(|s| {
        s.sh("", "for d in /tmp $TMPDIR; do cp /bin/echo $d/echo && $d/echo ran; done")
            .run()
            .prints("ran\nran");
    });
}
