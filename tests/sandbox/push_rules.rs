//! `--allow-push`, with real git against `git http-backend`.

use crate::credentials::{NETRC, SECRET, serve_git};
use crate::support::*;

const RULES: &str = "--credential api.test --allow-push refs/heads/agent/*";
const ONLY: &str = "sandbox-run: this sandbox may push only to refs/heads/agent/*";

/// A server that has `main` and `agent/old`, and a checkout that is one commit ahead.
fn serve(s: &Scratch, net: &Internet) {
    serve_git(s, net);
    s.host(
        "git push -q ~/served/app.git main main:agent/old; git commit -q --allow-empty -m second; git tag v1
        cd ~/served/app.git; git symbolic-ref HEAD refs/heads/main; git config receive.advertisePushOptions true
        git config receive.certNonceSeed seed; git config receive.shallowUpdate true",
    );
}

fn refs(s: &Scratch) -> String {
    s.host("git -C ~/served/app.git for-each-ref --format='%(refname:lstrip=2) %(subject)'")
}

#[test]
fn a_delegate_clones_and_pushes_its_own_branches_and_nothing_else() {
    each_caller_online(|s, net| {
        serve(s, net);
        let mut shell = net.shell(&format!("{RULES} --events ~/events"));
        shell
            .run("git clone -q https://api.test/app.git copy && git -C copy log --format=%s")
            .prints("first");
        shell.run("git push -q origin main:agent/x main:agent/old").succeeds();
        let before = refs(s);
        assert_eq!(before, "agent/old second\nagent/x second\nmain first\n");
        for (arguments, why) in [
            ("main", &*format!("[remote rejected] main -> main ({ONLY})")),
            ("v1", ONLY),
            ("main:agents/x", ONLY),
            (":agent/x", "this sandbox may delete no ref"),
            ("main:agent/y main", "main -> agent/y (sandbox-run: another ref of this push was denied)"),
            ("--mirror", ONLY),
            ("-o merge_request.auto_merge main:agent/y", "merge it into another branch"),
        ] {
            shell.run(&format!("git push origin {arguments}")).fails_with(why);
            assert_eq!(refs(s), before, "{arguments}");
        }
        // The proxy cannot tell a forced push.
        shell.run("git push -qf -o ci.skip origin main~:refs/heads/agent/x").succeeds();
        assert!(refs(s).contains("agent/x first"));
        shell.top.finish().warns_about("a push to refs/heads/main at api.test:443 was denied");
        assert!(s.read("~/events").contains("the deletion of refs/heads/agent/x"));

        net.sh("--credential api.test", "git push -q origin main v1 :agent/x").run().succeeds();
        assert_eq!(refs(s), "agent/old second\nmain second\nv1 second\n");
    });
}

#[test]
fn large_shallow_signed_and_sha256_pushes_are_checked_too() {
    each_caller_online(|s, net| {
        s.needs("ssh-keygen");
        serve(s, net);
        s.host(
            "git clone -q --depth 1 file://$PWD shallow; git -C shallow remote set-url origin https://api.test/app.git
            git config gpg.format ssh; git config user.signingKey $PWD/key
            git init -q -b main --object-format=sha256 new; git -C new commit -q --allow-empty -m new
            git -C new remote add origin https://api.test/app.git",
        );
        let mut shell = net.shell(RULES);
        shell.run("ssh-keygen -qt ed25519 -N '' -f key").succeeds();
        let mut only_its_own = |push: &str, name: &str| {
            let before = refs(s);
            shell.run(&format!("{push} origin +main")).fails_with(ONLY);
            assert_eq!(refs(s), before, "{push}");
            shell.run(&format!("{push} origin main:agent/{name}")).succeeds();
            assert!(refs(s).contains(&format!("agent/{name} ")), "{push}");
        };
        only_its_own("git -C shallow push", "shallow");
        only_its_own("git push --signed -o ci.skip", "signed");
        // Past http.postBuffer git sends a probe, and then chunks.
        s.host("head -c 3M /dev/urandom > big; git add big; git commit -qm big");
        only_its_own("git push", "large");
        assert!(net.headers("transfer-encoding").contains(&"chunked".to_owned()));
        s.host("rm -rf ~/served/app.git; git init -q --bare --object-format=sha256 ~/served/app.git");
        only_its_own("git -C new push", "sha256");
    });
}

#[test]
fn git_lfs_uploads_and_downloads() {
    each_caller_online(|s, net| {
        s.needs("git-lfs");
        serve(s, net);
        s.host(
            "git lfs install --local; git lfs track big; echo content > big; git add .; git commit -qm big",
        );
        let script =
            "git push -q origin main:agent/x >&2; rm -r big .git/lfs/objects; git lfs pull >&2; cat big";
        net.sh(RULES, script).run().prints("content");
        assert!(net.seen_by("web").iter().any(|request| request["method"] == "PUT"));
        assert!(refs(s).contains("agent/x big"));
    });
}

#[test]
fn a_models_api_is_no_git_host() {
    each_caller(|s| {
        s.profile("model", "[[credentials]]\nhost = 'api.anthropic.com'\nenv = 'KEY'");
        for host in ["--credential", "--allow-host"] {
            let report =
                s.json(&format!("explain --json -p model {host} api.test --allow-push refs/heads/x"));
            let expected = serde_json::json!([{ "value": "api.test", "source": "--allow-push" }]);
            assert_eq!(report["network"]["git_hosts"], expected);
        }
    });
}

#[test]
fn a_second_ref_cannot_be_hidden_and_what_cannot_be_parsed_is_refused() {
    each_caller_online(|s, net| {
        serve(s, net);
        s.write("push.py", include_str!("../fixtures/crafted_push.py"));
        let push = format!("COMMIT=$(git rev-parse main~) {PYTHON} push.py");
        let (valid, before) = ("plain gzip chunked both late escaped query", refs(s));
        // With a rule for the whole host, only the push rules stand in the way.
        let mut open = net.runner(RULES);
        let mut shell = Shell::open(open.args(["--allow-request", "* api.test/**"]));
        let hidden = format!("{push} hidden/ {valid} members flush probe newline cut brotli bomb");
        shell.run(&hidden).prints(&["403"; 14].join(" "));
        shell
            .run(&format!("{push} agent/2 flush probe newline cut brotli bomb"))
            .prints(&["403"; 6].join(" "));
        assert!(net.seen_by("web").is_empty());
        assert_eq!(refs(s), before);

        shell.run(&format!("{push} agent/2 {valid}")).prints(&["200"; 7].join(" "));
        assert_eq!(refs(s).matches("agent/2").count(), 7);
    });
}

#[test]
fn the_hosts_api_and_its_ssh_are_closed() {
    each_caller_online(|s, net| {
        s.write("~/.netrc", format!("{NETRC}machine other.test login x password y\n"));
        let calls = "for call in '-X DELETE https://api.test/api/branches/main' \
            '-d x https://api.test/api/contents/git-upload-pack' '-X PUT http://api.test:8080/refs/heads/main' \
            'https://api.test/api/branches/main?_method=DELETE' https://api.test/api/branches; do \
            curl -so /dev/null -w '%{http_code} ' $call; done";
        let shout = "echo hi | sandbox-run connect api.test 7";
        let mut shell = net.shell(&format!("{RULES} --allow-host *"));
        shell.run(calls).prints("403 403 403 403 200 ");
        shell.run("sandbox-run connect api.test 22").exits(125).says("takes only HTTP and HTTPS");
        shell.run("sandbox-run connect 192.0.2.1 22").exits(125).says("it leads to api.test");
        shell.run(shout).never_shows("HI");
        assert_eq!(net.seen().iter().filter(|note| note["service"] != "dns").count(), 1);
        let mut shell = net.shell("--credential api.test --allow-host *");
        shell.run(calls).prints("200 200 200 200 200 ");
        shell.run(shout).prints("HI");

        let launch = |flags: &str| net.sh(&format!("{RULES} {flags}"), "true").run();
        launch("--allow-host other.test").succeeds().is_quiet();
        launch("--allow-host other.test:22").succeeds().warns_about("do not hold over ssh");
        launch("-p fleet --allow-host other.test").succeeds().warns_about("do not hold for other.test");
    });
}

#[test]
fn the_rules_hold_for_a_login_that_the_command_has_itself() {
    each_caller_online(|s, net| {
        serve(s, net);
        let mut shell = net.shell("-p fleet --allow-host api.test --allow-push refs/heads/agent/*");
        for (name, scheme) in [("secure", "https"), ("plain", "http")] {
            shell.run(&format!("git push {scheme}://api.test/app.git main")).fails_with(ONLY);
            shell.run(&format!("git push {scheme}://api.test/app.git main:agent/{name}")).succeeds();
        }
        assert_eq!(refs(s), "agent/old first\nagent/plain second\nagent/secure second\nmain first\n");
    });
}

#[test]
fn a_sub_agent_is_lent_the_credential_for_fewer_refs() {
    each_caller_online(|s, net| {
        serve(s, net);
        s.profile(
            "wide",
            "network = { mode = 'proxy', allow_push = ['refs/*'] }\n[[credentials]]\nhost = 'api.test'",
        );
        let mut shell = net.shell(RULES);
        shell.run("sandbox-run --allow-push 'refs/heads/*' -- true").is_refused(&["refs/heads/*", "parent"]);
        shell.run("sandbox-run -p wide -- git push origin main").fails_with(ONLY);
        shell.enter("--allow-push 'refs/heads/agent/a/*'");
        shell.run("git push origin main:agent/b").fails_with("only to refs/heads/agent/a/*");
        shell
            .run("sandbox-run -p wide -- git push origin main:agent/b")
            .fails_with("only to refs/heads/agent/a/*");
        shell.run("git push -q origin main:agent/a/x; cat ~/.netrc").succeeds().never_shows(SECRET);
        shell.leave();
        shell.run("git push -q origin main:agent/c").succeeds();

        // The parent has no rules, and holds the credential or the secret itself.
        for (parent, name) in [("--credential api.test", "d"), ("-p fleet", "e")] {
            let child =
                "sandbox-run --credential api.test --allow-push 'refs/heads/agent/*' -- git push origin";
            net.sh(parent, &format!("{child} main:agent/{name} && {child} main")).run().fails_with(ONLY);
        }
        let pushed = "agent/a/x second\nagent/c second\nagent/d second\nagent/e second\n";
        assert_eq!(refs(s), format!("{pushed}agent/old first\nmain first\n"));
    });
}

#[test]
fn rules_that_could_not_hold_stop_the_launch() {
    each_caller(|s| {
        s.write("~/.netrc", NETRC);
        s.launch("--allow-push refs/heads/x").is_refused(&["--allow-push", "--credential"]);
        s.launch("--allow-push refs/heads/x --allow-host *.test").is_refused(&["--allow-push"]);
        s.launch(&format!("{RULES} --net host")).is_refused(&["--net proxy"]);
        s.launch("--credential api.test --allow-push agent/*").exits(125).says("refs/heads/agent/*");
        s.profile("open", "extends = ['dev']\nnetwork.allow_push = ['refs/heads/x']");
        s.launch("-p open").is_refused(&["need the proxy"]);
        s.launch("-p open --credential api.test").prints("started");
        let local = "--allow-host localhost:3000 --allow-push refs/heads/x --host-port";
        s.launch(&format!("{local} 3000")).is_refused(&["3000", "around the rules"]);
        s.launch(&format!("{local} 3001")).prints("started");
    });
}
