//! Real programs that ignore the proxy variables reach the allowed servers, and no others.

use crate::credentials::{BASIC, NETRC};
use crate::support::*;

/// So that no program can have used one.
const NO_VARIABLES: &str = "unset $(env | grep -io '^[a-z_]*proxy') GIT_SSH_COMMAND";

/// `script` takes a host. It must print `hello` if it can reach that host.
#[track_caller]
fn assert_reaches_one_host(net: &Internet, flags: &str, script: impl Fn(&str) -> String) {
    let run = |host| {
        let mut command = net.sh(flags, &format!("{NO_VARIABLES}; {}", script(host)));
        // Java and Node have their own lists of authorities, which lack the test's.
        command.env("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt").run()
    };
    net.seen();
    assert!(!run("other.test").says("a lookup of other.test was denied").status.success());
    net.assert_untouched();
    run("api.test").prints("hello");
}

fn with_toolchains(test: impl Fn(&Scratch, &Internet, &str)) {
    match std::env::var("SANDBOX_RUN_TOOLCHAINS") {
        Ok(dir) => each_caller_online(|s, net| test(s, net, &dir)),
        Err(_) => skip("SANDBOX_RUN_TOOLCHAINS must name a directory that scripts/install-toolchains filled"),
    }
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn maven_fetches_from_an_allowed_repository_also_with_a_credential() {
    with_toolchains(|s, net, dir| {
        let parent = "<groupId>g</groupId><artifactId>parent</artifactId><version>1</version>";
        let pom = |body: &str| format!("<project><modelVersion>4.0.0</modelVersion>{body}</project>");
        s.write(
            "~/public/g/parent/1/parent-1.pom",
            pom(&format!("{parent}<packaging>pom</packaging><name>hello</name>")),
        );
        s.write("pom.xml", pom(&format!(
            "<parent>{parent}<relativePath/></parent><artifactId>app</artifactId><repositories><repository>\
             <id>central</id><url>https://${{host}}/public</url></repository></repositories>"
        )));
        s.write("~/.netrc", NETRC);
        for (flags, sent) in [("--allow-host api.test:443", "-"), ("--credential api.test", BASIC)] {
            assert_reaches_one_host(net, &format!("-p base {flags} --grant-ro {dir}"), |host| {
                format!(
                    "export PATH={dir}/bin:$PATH MAVEN_OPTS=-XX:TieredStopAtLevel=1
                     sed s/'${{host}}'/{host}/ pom.xml > $TMPDIR/pom.xml; cd $TMPDIR
                     mvn -q -B -Dmaven.repo.local=repository validate >&2 && grep -o hello repository/g/parent/1/*.pom"
                )
            });
            let mut headers = net.headers("authorization");
            headers.dedup();
            assert_eq!(headers, [sent]);
        }
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn psql_reaches_an_allowed_server() {
    each_caller_online(|_, net| {
        let bin = "$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)";
        // The server refuses to run as root.
        net.as_root(&format!(
            "install -d -o sshd /run/db; cd /run/db; as='setpriv --reuid sshd --regid 99 --clear-groups'
             $as {bin}/initdb --no-sync -A trust -U ada -D data; echo host all all all trust > data/pg_hba.conf
             $as {bin}/pg_ctl start -D data -l log -o '-h 192.0.2.1 -k /run/db -c dynamic_shared_memory_type=mmap'"
        ));
        let psql = |host: &str| format!("{bin}/psql -h {host} -U ada -At -c \"select 'hello'\" postgres");
        assert_reaches_one_host(net, "--allow-host api.test:5432", psql);
        let mut shell = net.shell("--allow-host api.test:443");
        shell.run(&psql("api.test")).fails_with("port 5432 failed");
        shell.run(&psql("192.0.2.1")).fails_with("Network is unreachable");
        net.sh("--allow-host 192.0.2.0/24:5432", &psql("192.0.2.1")).run().prints("hello");
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn ssh_reaches_an_allowed_host_with_no_option() {
    each_caller_online(|_, net| {
        net.as_root("ssh-keygen -qt ed25519 -N '' -f ~/../internet/host_key");
        let keys = "ssh-keygen -qt ed25519 -N '' -f key; mkdir ~/.ssh; cp key.pub ~/.ssh/authorized_keys
            echo '*.test' $(cat ~/../internet/host_key.pub) > known_hosts";
        net.bare_sh(keys).run().succeeds();
        assert_reaches_one_host(net, "--allow-host api.test:22", |host| {
            format!("ssh -i key -o UserKnownHostsFile=known_hosts {host} echo hello")
        });
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn yarn_and_go_fetch_from_an_allowed_registry() {
    with_toolchains(|s, net, dir| {
        let package = r#""name": "greet", "version": "1.0.0""#;
        let dist = r#""dist": {"tarball": "https://api.test/public/greet.tgz"}"#;
        s.write("package/package.json", format!("{{{package}}}"));
        s.write("package/index.js", "console.log('hello');");
        let tags = r#""name": "greet", "dist-tags": {"latest": "1.0.0"}"#;
        s.write("~/public/greet", format!(r#"{{{tags}, "versions": {{"1.0.0": {{{package}, {dist}}}}}}}"#));
        s.host("tar czf ~/public/greet.tgz package");
        let flags = format!("-p base --allow-host api.test --grant-ro {dir}");
        assert_reaches_one_host(net, &flags, |host| {
            format!(
                "export PATH={dir}/bin:$PATH YARN_NPM_REGISTRY_SERVER=https://{host}/public YARN_HTTP_RETRY=0
                 export YARN_ENABLE_TELEMETRY=0 YARN_NODE_LINKER=node-modules YARN_NPM_MINIMAL_AGE_GATE=0
                 cd $TMPDIR; echo {{}} > package.json; touch yarn.lock; yarn4 add greet >&2 && node node_modules/greet"
            )
        });
        s.write("~/public/greet.test/hello/@v/v1.0.0.info", r#"{"Version": "v1.0.0"}"#);
        s.write("~/public/greet.test/hello/@v/v1.0.0.mod", "module greet.test/hello\n");
        s.write("~/public/greet.test/hello/@v/list", "v1.0.0\n");
        assert_reaches_one_host(net, &flags, |host| {
            format!(
                "export GOPROXY=https://{host}/public GOSUMDB=off GODEBUG=netdns=go GOPATH=$TMPDIR GOCACHE=$TMPDIR/c
                 {dir}/bin/go list -m -f '{{{{slice .Path 11}}}}' greet.test/hello@v1.0.0"
            )
        });
    });
}

#[test]
#[ignore = "scripts/test-programs runs it"]
fn an_older_nodes_fetch_c_ares_and_musl_find_an_allowed_host() {
    each_caller_online(|s, net| {
        let flags = "--allow-host api.test";
        assert_reaches_one_host(net, flags, |host| {
            format!("node -e \"fetch('https://{host}').then(reply => reply.text()).then(console.log)\"")
        });
        // `resolve4` asks c-ares, and not the C library.
        assert_reaches_one_host(net, flags, |host| {
            let get = "([address]) => http.get(`http://${address}`, reply => reply.pipe(process.stdout))";
            format!("node -e 'dns.promises.resolve4(\"{host}\").then({get})'")
        });
        s.write("get.c", include_str!("../fixtures/get.c"));
        s.host("musl-gcc -static -o get get.c");
        assert_reaches_one_host(net, flags, |host| format!("./get {host} > answer && tail -n 1 answer"));
    });
}
