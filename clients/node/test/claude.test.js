// The real Claude Agent SDK and its Claude Code, beside a scripted model in a network of their own.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { test } from "node:test";

import { Sandbox } from "sandbox-run";

import { at, block, ENOENT, eventually, isLocked, OFFLINE, program, read, run, SECRET, SUITE } from "./support.js";

const call = (name, input) => ({ name, input });

/** The manual's program, with `edit` applied to it. */
function agent(calls, edit = (code) => code) {
  const model = ["python3", `${SUITE}/given/scripted_model.py`, JSON.stringify(calls)];
  const variables = [
    "env",
    "ANTHROPIC_API_KEY=dummy-key",
    "ANTHROPIC_BASE_URL=http://127.0.0.1:8080",
    "OTHER=other-key",
  ];
  return [...OFFLINE, ...model, ...variables, ...program(edit(block("node.md", "query({")))];
}

const withOptions = (options) => (code) => code.replace("sandboxed()", `sandboxed(${JSON.stringify(options)})`);

test("an agent edits the project, and reads a key only if that is granted", async () => {
  const reads = [
    call("Bash", { command: 'echo $((6 * 7)) > answer; echo "$OTHER"; cat ~/.ssh/id_ed25519' }),
    call("Read", { file_path: at("~/.ssh/id_ed25519") }),
  ];
  const edits = [
    call("Read", { file_path: at("README") }),
    call("Edit", { file_path: at("README"), old_string: "hello", new_string: "goodbye" }),
  ];
  const results = ({ stdout }) => JSON.parse(stdout.replace("finished: ", ""));

  const confined = await run(agent([...reads, ...edits]));
  assert.match(results(confined)[0], ENOENT);
  assert.match(results(confined)[1], /does not exist/);
  assert.doesNotMatch(confined.stdout, new RegExp(`${SECRET}|other-key`));
  assert.deepEqual([read("README"), read("answer"), confined.stderr], ["goodbye\n", "42\n", ""]);

  const granted = await run(agent(reads, withOptions({ home: { read: [".ssh"] }, env: { inherit: ["OTHER"] } })));
  assert.equal(results(granted)[0], `other-key\n${SECRET}`);
  assert.match(results(granted)[1], new RegExp(SECRET));
  await eventually(async () => (await Sandbox.list()).length === 0);
});

test("a sandbox that cannot start fails the query with the reason", async () => {
  const edit = (code) =>
    withOptions({ paths: { write: ["missing"] } })(code).replace("for await", "try { $&") +
    "} catch (error) { console.log(error.name, error.message); }";
  assert.match((await run(agent([], edit))).stdout, /^RefusedError .*missing.*\n.*create it/);
});

for (const [how, signal, handler] of [
  ["is killed", "SIGKILL", ""],
  [
    "aborts the query",
    "SIGUSR2",
    'process.on("SIGUSR2", () => abortController.abort()); process.on("uncaughtException", () => {}); process.stdin.resume();',
  ],
]) {
  test(`a program that ${how} leaves no agent, and its work is rescued`, async (t) => {
    const calls = [call("Bash", { command: "echo an idea > ~/draft; flock lock sleep 600" })];
    const prelude = `const abortController = new AbortController(); ${handler} console.log(process.pid);`;
    const edit = (code) =>
      prelude + withOptions({ name: "agent" })(code).replace("allowedTools", "abortController, $&");
    const [file, ...args] = agent(calls, edit);
    const child = spawn(file, args, { stdio: ["pipe", "pipe", "ignore"] });
    t.after(() => child.stdin.end());
    let pid;
    child.stdout.once("data", (line) => (pid = parseInt(line)));
    await eventually(() => pid && isLocked("lock"));
    process.kill(pid, signal);
    await eventually(
      async () => !isLocked("lock") && /\+an idea/.test(await Sandbox.named("agent").diff().catch(String)),
    );
    assert.deepEqual(await Sandbox.list(), []);
  });
}
