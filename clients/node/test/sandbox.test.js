import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { test } from "node:test";

import { RefusedError, Sandbox } from "sandbox-run";

import {
  all,
  at,
  block,
  eventually,
  isLocked,
  onWarning,
  open,
  program,
  read,
  run,
  SUITE,
  warnings,
  write,
} from "./support.js";

const isGone = async () => (await Sandbox.list()).length === 0;

test("options are the keys of a profile, and a value shows in no argument", async () => {
  write("~/other/file", "other");
  const value = "${HOME} $(id) not-for-other-users";
  const box = await open({
    name: "box",
    working_dir: at("~/other"),
    env: { set: { TOKEN: value } },
    flags: ["-e", "A=b"],
  });
  assert.equal((await box.shell('cat file; echo " $A $TOKEN"')).stdout, `other b ${value}\n`);
  const [{ id, pid }] = await Sandbox.list();
  assert.deepEqual([id, box.name], ["box", "box"]);
  assert.match(read(`/proc/${pid}/cmdline`), /A=b/);
  assert.doesNotMatch(read(`/proc/${pid}/cmdline`), /other-users/);
});

test("a sandbox that cannot start says why, and what to do", async () => {
  const error = await open({ working_dir: at("~") }).catch((error) => error);
  assert.ok(error instanceof RefusedError);
  assert.match(error.remedy, /--grant/);
  assert.ok(error.message.endsWith(error.remedy));
  await assert.rejects(open({ copyOnWrite: true }), { name: "RefusedError", message: /copyOnWrite/ });
  await assert.rejects(open({ paths: { write: ["missing"] } }), { message: /missing/ });
  await assert.rejects(open({ profile: "--help" }), { name: "RefusedError", message: /--help/ });
  await assert.rejects(open({ name: "a b" }), { kind: "usage" });
  await assert.rejects(open({ binary: "/missing" }), { kind: "cannot-run", message: /\/missing: ENOENT/ });
  assert.throws(() => Sandbox.named("--help"), RefusedError);
  assert.ok(await isGone());
});

test("a name that is taken is refused, and its sandbox goes on", async () => {
  await open({ name: "box" });
  await assert.rejects(open({ name: "box" }), RefusedError);
  assert.equal(await Sandbox.named("box").read("README"), "hello\n");
});

test("closing ends every process, and can be repeated", async () => {
  const box = await open();
  await box.shell("flock lock sleep 600 > /dev/null 2>&1 &");
  await eventually(() => isLocked("lock"));
  await Promise.all([box.close(), box[Symbol.asyncDispose]()]);
  assert.ok(!isLocked("lock") && (await isGone()));
  await box.close();
});

test("closing a sandbox that has ended by itself still tells what it left", async () => {
  await open({ idle: 100 });
  const short = await open({ flags: ["--", "sh", "-c", "echo idea > /tmp/draft; exit 3"] });
  await eventually(isGone);
  await short.close();
  assert.ok(warnings.some((line) => line.includes(short.name)));
});

test("an abort at any moment of the start leaves no sandbox", async () => {
  for (let delay = 0, box; !box; delay = 1 + Math.floor(delay * 1.3)) {
    assert.ok(await isGone(), `after ${delay} ms`);
    box = await open({ signal: AbortSignal.timeout(delay) }).catch((error) => assert.equal(error.name, "TimeoutError"));
  }
});

test("so does one of a named start, and it stops no other sandbox of that name", async () => {
  const abortAfter = (delay, name) => open({ name, signal: AbortSignal.timeout(delay) }).catch(() => undefined);
  let delay = 0;
  for (; !(await abortAfter(delay, "box")); delay = 1 + Math.floor(delay * 1.1)) {
    await eventually(isGone);
  }
  for (; delay > 0; delay = Math.floor(delay / 2)) {
    assert.equal(await abortAfter(delay, "box"), undefined);
  }
  assert.equal((await Sandbox.named("box").shell("echo alive")).stdout, "alive\n");
});

test("a program that is killed leaves no sandbox, and its work is rescued", async () => {
  const [node, file] = program(`
    import { Sandbox } from "sandbox-run";
    const box = await Sandbox.open({ profile: "ci", name: "box", events: true });
    await box.shell("echo an idea > /tmp/draft; flock lock sleep 600");`);
  write("~/tmp/.keep", "");
  const child = spawn(node, [file], { stdio: "ignore", env: { ...process.env, TMPDIR: at("~/tmp") } });
  await eventually(() => isLocked("lock"));
  child.kill("SIGKILL");
  await eventually(async () => !isLocked("lock") && (await isGone()));
  const box = Sandbox.named("box", { onWarning });
  await box.close();
  assert.match(await box.diff(), /\+an idea/);
  assert.deepEqual(readdirSync(at("~/tmp")), [".keep"]);
});

test("a program that forgets to close can exit, which ends its sandbox", async () => {
  await run(program('import { Sandbox } from "sandbox-run"; await Sandbox.open({ events: true });'));
  await eventually(isGone);
});

test("inside a sandbox it starts sub-agents, which hold no more than their parent", async () => {
  const [node, file] = program(`
    import { Sandbox } from "sandbox-run";
    const options = { name: "worker", copy_on_write: true, events: true, subagents: { max_concurrent: 1 } };
    const worker = await Sandbox.open(options);
    await worker.write("README", "changed");
    const key = await worker.shell("cat ~/.ssh/id_ed25519");
    const waiting = await Sandbox.open({ signal: AbortSignal.timeout(300) }).catch(({ name }) => name);
    const running = (await Sandbox.list()).map(({ id }) => id);
    await worker.close();
    const events = [];
    for await (const { event } of worker.events({ follow: true })) events.push(event);
    await worker.apply();
    const greedy = await Sandbox.open({ network: { mode: "host" } }).catch(({ name }) => name);
    console.log(JSON.stringify([key.status, waiting, running, events.at(0), events.at(-1), greedy]));`);
  const parent = await open({ paths: { read: [SUITE, `${file}/..`, node] }, subagents: { max_concurrent: 1 } });
  const { stdout, stderr } = await parent.exec([node, file]);
  assert.equal(stdout, `${JSON.stringify([1, "TimeoutError", ["worker"], "start", "exit", "RefusedError"])}\n`, stderr);
  assert.equal(read("README"), "changed");
});

test("events can be followed, and read again after the end", async () => {
  const box = await open({ events: true });
  const names = [];
  for await (const { event, command } of box.events({ follow: true })) {
    names.push(event);
    if (event === "start") {
      await box.exec(["echo", "é".repeat(50_000)]);
    } else if (event === "exec") {
      assert.equal(command[1], "é".repeat(50_000));
      await Sandbox.named(box.name).close();
    }
  }
  assert.deepEqual(names, ["start", "exec", "exec-exit", "exit"]);
  assert.deepEqual(
    (await all(box.events())).map(({ event }) => event),
    names,
  );
  assert.deepEqual(
    readdirSync(tmpdir()).filter((name) => name.includes("events")),
    [],
  );
  await assert.rejects(all((await open()).events()), { remedy: /events: true/ });
});

test("following ends with an abort, and with the death of the runner", async () => {
  const box = await open({ events: true });
  await assert.rejects(all(box.events({ follow: true, signal: AbortSignal.timeout(50) })), { name: "TimeoutError" });
  const events = all(box.events({ follow: true }));
  process.kill((await Sandbox.list())[0].pid, "SIGKILL");
  assert.equal((await events)[0].event, "start");
});

test("requests are followed and answered, each by its own sandbox", async () => {
  write("~/library/file", "library");
  write("~/private/file", "private");
  const [box, other] = [await open({ name: "box" }), await open({ name: "box2" })];
  const ask = (who, path, ...more) =>
    who.exec(["sandbox-run", "ask", "--grant", at(path), "--why", "to read", ...more]);
  assert.equal((await ask(other, "~/library")).status, 2);
  assert.deepEqual(await all(box.requests()), []);

  const answering = (async () => {
    for await (const { id, run, target, why } of box.requests({ follow: true })) {
      assert.deepEqual([run, why], ["box", "to read"]);
      await (target === at("~/library") ? box.approve(id, { readOnly: true }) : box.refuse(id, "-not that"));
    }
  })();
  assert.equal((await ask(box, "~/library", "--wait", "1m")).status, 0);
  assert.equal(await box.read(at("~/library/file")), "library");
  await assert.rejects(box.write(at("~/library/file"), ""), { code: "EROFS" });
  const refused = await ask(box, "~/private", "--wait", "1m");
  assert.equal(refused.status, 1);
  assert.match(refused.stdout + refused.stderr, /-not that/);
  await box.close();
  await answering;
  assert.equal((await all(other.requests())).length, 1);
  await assert.rejects(all(Sandbox.named("nobody").requests({ follow: true })), /nobody/);
  await assert.rejects(all(other.requests({ follow: true, signal: AbortSignal.timeout(50) })), {
    name: "TimeoutError",
  });
});

test("a host is allowed and denied while the sandbox runs", async (t) => {
  const server = createServer((_, response) => response.end("served")).listen(0, "127.0.0.1");
  t.after(() => server.close().closeAllConnections());
  await once(server, "listening");
  const [box, address] = [await open({ network: { mode: "proxy" } }), `127.0.0.1:${server.address().port}`];
  const status = async () =>
    (await box.exec(["curl", "-s", "--noproxy", "", "-o/dev/null", "-w%{http_code}", address])).stdout;
  assert.equal(await status(), "403");
  assert.deepEqual(
    (await all(box.requests())).map(({ kind, target }) => [kind, target]),
    [["host", address]],
  );
  await box.allowHost(address);
  assert.equal(await status(), "200");
  await box.denyHost(address);
  assert.equal(await status(), "403");
});

test("the manual's examples work", async () => {
  write("~/projects/library/file", "");
  const prelude =
    'import { Sandbox } from "sandbox-run"; const box = await Sandbox.open({ profile: "ci", name: "box" });';
  assert.equal((await run(program(prelude + block("node.md", "box.spawn")))).stdout, "stdout 1\n");

  const answering = run(program(prelude + block("node.md", "box.approve")));
  await eventually(async () => (await Sandbox.list()).some(({ id }) => id === "box"));
  const ask = (path) => Sandbox.named("box").exec(["sandbox-run", "ask", "--grant-ro", at(path), "--wait", "1m"]);
  assert.deepEqual([(await ask("~/projects/library")).status, (await ask("~/.ssh")).status], [0, 1]);
  await Sandbox.named("box").close();
  await answering;
});
