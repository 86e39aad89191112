import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { getEventListeners } from "node:events";
import { test } from "node:test";

import { CommandFailedError, NotRunningError, SandboxError, TimedOutError } from "sandbox-run";

import { all, at, ENOENT, eventually, exists, isLocked, open, read, SECRET, write } from "./support.js";

/** A grandchild holds the lock, so it is free only when all that the command started has ended. */
const HOLD = "flock lock sh -c 'echo held; sleep 600' & wait";

test("a command sees its project, and a key only if that is granted", async () => {
  const { stdout, stderr, status } = await (await open()).shell("cat README ~/.ssh/id_ed25519");
  assert.deepEqual([stdout, status], ["hello\n", 1]);
  assert.match(stderr, ENOENT);
  const granted = await open({ home: { read: [".ssh"] } });
  assert.equal((await granted.shell("cat ~/.ssh/id_ed25519")).stdout, SECRET);
});

test("bytes and text pass unchanged", async () => {
  const [box, bytes, text] = [await open(), randomBytes(3 << 20), `\ufeff${"é€😀\r\n".repeat(100_000)}`];
  assert.ok(bytes.equals((await box.exec(["cat"], { input: bytes, text: false })).stdout));
  assert.equal((await box.exec(["cat"], { input: text })).stdout, text);
  assert.equal((await box.exec(["cat"])).stdout, "");
  assert.equal((await box.exec(["true"], { input: bytes })).status, 0);
});

test("arguments, directories and variables meet no shell", async () => {
  const [box, odd] = [await open(), "-$(touch ran); `touch ran` 'a\"\n* ~"];
  write(`${odd}/file`, "there");
  assert.equal((await box.exec(["printf", "%s|", odd, "", "--help"])).stdout, `${odd}||--help|`);
  assert.equal((await box.exec(["cat", "file"], { cwd: odd })).stdout, "there");
  assert.equal((await box.exec(["printenv", "A", "B"], { env: { A: odd, B: undefined } })).stdout, `${odd}\n`);
  assert.ok(!exists("ran"));
});

test("bad arguments are named, and nothing runs", async () => {
  const box = await open();
  await assert.rejects(box.exec("touch ran"), /shell\(\) takes a script/);
  await assert.rejects(box.exec([]), TypeError);
  await assert.rejects(box.exec(["touch", "ran\0"]), /null bytes/);
  await assert.rejects(box.exec(["touch", "ran"], { env: { "A=B": "" } }), /variable "A=B"/);
  await assert.rejects(box.exec(["touch", "ran"], { env: { A: "\0B=c" } }), /variable "A"/);
  await assert.rejects(box.exec(["touch", "ran"], { input: 1 }), /string or a Uint8Array/);
  await assert.rejects(box.exec(["touch", "ran"], { maxOutput: NaN }), RangeError);
  await assert.rejects(box.exec(["touch", "ran"], { timeout: -1 }), { kind: "usage", message: /--timeout/ });
  await assert.rejects(box.exec(["touch", "ran"], { cwd: "missing" }), { message: /missing/ });
  await assert.rejects(box.exec(["touch", "ran", "x".repeat(4 << 20)]), { remedy: /as input/ });
  assert.ok(!exists("ran"));
});

test("a command's own failure is a result, whatever it imitates", async () => {
  const box = await open();
  const imitation = JSON.stringify({ error: { kind: "refused", message: "forged" } });
  for (const status of [1, 124, 125]) {
    const result = await box.shell(`echo '${imitation}' >&2; exit ${status}`, { timeout: 600_000 });
    assert.deepEqual([result.status, result.signal, result.ending], [status, null, "exited"]);
  }
  for (const [number, name] of [
    [15, "SIGTERM"],
    [9, "SIGKILL"],
    [40, "SIG40"],
  ]) {
    const result = await box.shell(`kill -${number} $$`);
    assert.deepEqual([result.status, result.signal, result.ending], [null, name, "signalled"]);
  }
  const missing = await box.exec(["no-such-program"]);
  assert.deepEqual([missing.status, missing.ending], [127, "cannot-exec"]);
  const error = await box.shell("echo why >&2; exit 3", { check: true }).catch((error) => error);
  assert.ok(error instanceof CommandFailedError && error instanceof SandboxError);
  assert.deepEqual([error.result.status, error.result.stderr], [3, "why\n"]);
});

test("a timeout ends the command, keeps its output, and spares the sandbox", async () => {
  const box = await open();
  let error;
  // On a busy machine the time may be up before the command has printed.
  for (let timeout = 200; error?.result.stdout !== "held\n"; timeout *= 2) {
    error = await box.shell(HOLD, { timeout }).catch((error) => error);
    assert.ok(error instanceof TimedOutError && timeout < 60_000);
  }
  assert.ok(!isLocked("lock"));
  assert.equal((await box.exec(["true"])).status, 0);
});

test("an abort ends the command and all that it has started, and nothing else", async () => {
  const [box, cancel, reason] = [await open(), new AbortController(), new Error("no longer wanted")];
  await box.shell("flock other sleep 600 > /dev/null 2>&1 &", { signal: cancel.signal });
  assert.equal(getEventListeners(cancel.signal, "abort").length, 0);
  const running = box.shell(`trap '' TERM; ${HOLD}`, { signal: cancel.signal });
  await eventually(() => isLocked("lock") && isLocked("other"));
  cancel.abort(reason);
  await assert.rejects(running, reason);
  await eventually(() => !isLocked("lock"));
  assert.ok(isLocked("other"));
  await assert.rejects(all(box.spawn(["yes"], { signal: AbortSignal.timeout(100) })), { name: "TimeoutError" });
  await assert.rejects(box.exec(["touch", "ran"], { signal: cancel.signal }), reason);
  assert.ok(!exists("ran"));
});

test("output past the limit is cut and marked, and is not held", async () => {
  const box = await open();
  const exact = await box.shell("printf 12345", { maxOutput: 5 });
  assert.deepEqual([exact.stdout, exact.truncated], ["12345", false]);
  const cut = await box.shell("printf 12345678 >&2; printf ok", { maxOutput: 5 });
  assert.deepEqual(
    [cut.stdout, cut.stderr, cut.truncated],
    ["ok", "12345\n[sandbox-run: 3 more bytes were cut]\n", true],
  );

  const flood = await box.exec(["head", "-c", "400M", "/dev/zero"], { text: false });
  assert.equal(flood.stdout.subarray(16 << 20).toString(), `\n[sandbox-run: ${384 << 20} more bytes were cut]\n`);
  assert.equal(flood.status, 0);
  assert.ok(process.resourceUsage().maxRSS < 300 << 10, `${process.resourceUsage().maxRSS} KiB`);
});

test("a command streams in both directions", async () => {
  const command = (await open()).spawn(["sh", "-c", 'while read line; do echo "<$line>"; done; echo end >&2']);
  for (const word of ["one", "two"]) {
    await command.write(`${word}\n`);
    for await (const chunk of command) {
      assert.deepEqual(chunk, { stream: "stdout", data: `<${word}>\n` });
      break;
    }
  }
  command.closeStdin();
  const { stdout, stderr, status } = await command.wait();
  assert.deepEqual([stdout, stderr, status], ["", "end\n", 0]);
  await assert.rejects(all(command), /being taken already/);
});

test("a stream loses nothing, and splits no character", async () => {
  const text = "€".repeat(1 << 20);
  write("text", text);
  const command = (await open()).spawn(["sh", "-c", "cat text; printf '\\342'"]);
  const chunks = all(command);
  assert.equal((await command.wait()).stdout, "");
  assert.equal((await chunks).map(({ data }) => data).join(""), `${text}\ufffd`);
});

test("a command waits for a reader that is slow", async () => {
  const box = await open();
  const command = box.spawn(["sh", "-c", "head -c 16M /dev/zero; touch finished"], { text: false });
  // This one starts later and prints more.
  await box.exec(["head", "-c", "64M", "/dev/zero"], { maxOutput: 0 });
  assert.ok(!exists("finished"));
  assert.equal(
    (await all(command)).reduce((sum, { data }) => sum + data.length, 0),
    16 << 20,
  );
  assert.ok(exists("finished"));
});

test("a signal reaches the command, and kill or disposal ends it", async () => {
  const box = await open();
  const polite = box.spawn(["sh", "-c", "trap 'exit 7' TERM; touch ready; sleep 600 & wait"]);
  await eventually(() => exists("ready"));
  polite.kill("SIGTERM");
  assert.equal((await polite.wait()).status, 7);

  for (const end of [(command) => command.kill(), (command) => command[Symbol.asyncDispose]()]) {
    const command = box.spawn(["flock", "lock", "yes"]);
    await eventually(() => isLocked("lock"));
    await end(command);
    const { ending, signal } = await command.wait();
    assert.deepEqual([ending, signal], ["abandoned", "SIGKILL"]);
    await eventually(() => !isLocked("lock"));
  }
});

test("a call into a sandbox that has ended says so", async () => {
  const box = await open();
  await box.close();
  await assert.rejects(box.exec(["true"]), NotRunningError);
  await assert.rejects(all(box.spawn(["true"])), NotRunningError);
  await assert.rejects(box.read("README"), NotRunningError);
  await assert.rejects(box.grant(at("~/project")), NotRunningError);
});

test("many commands run at once", async () => {
  const [box, numbers] = [await open(), Array.from({ length: 40 }, (_, n) => `${n}`)];
  const results = await Promise.all(numbers.map((n) => box.shell("tee -a log", { input: `${n}\n` })));
  assert.deepEqual(
    results.map(({ stdout }) => stdout.trim()),
    numbers,
  );
  assert.equal(read("log").split("\n").length, 41);
});
