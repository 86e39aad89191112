// The commands of docs/mcp.md, with the real server and real clients. scripts/test-node has run the page's `npm install`.

import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import { beforeEach, test } from "node:test";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { Sandbox } from "sandbox-run";

import { at, block, exists, host, OFFLINE, read, run, SECRET, SUITE, write } from "./support.js";

const { command, args } = JSON.parse(block("mcp.md", "mcpServers")).mcpServers.files;
const PATH = process.env.PATH;

beforeEach(() => {
  host(`mkdir -p ~/.local; cp -r ${SUITE}/given/.local ~`);
  write("~/notes/todo", "buy milk");
  process.env.PATH = `${at("~/.local/bin")}:${SUITE}/node_modules/.bin:${PATH}`;
});

/** Returns a way to call the server's tools. */
async function connect(t, argv, env = {}) {
  const client = new Client({ name: "test", version: "1" });
  const [command, ...args] = [...OFFLINE, "setpriv", "--inh-caps=-all", "--ambient-caps=-all", ...argv];
  const transport = new StdioClientTransport({ command, args, env, stderr: "pipe" });
  const messages = text(transport.stderr);
  await client.connect(transport).catch(async () => assert.fail(`${argv.join(" ")}\n${await messages}`));
  t.after(() => client.close());
  const call = async (name, input) => (await client.callTool({ name, arguments: input })).content[0].text;
  return {
    read: (file) => call("read_text_file", { path: at(file) }),
    write: (file, content) => call("write_file", { path: at(file), content }),
    close: () => client.close(),
  };
}

/** The page's command, with the flags that a row of its table adds. */
function withRow(start) {
  const row = read(`${SUITE}/given/mcp.md`)
    .split("\n")
    .find((line) => line.startsWith(`| ${start}`));
  const end = args.indexOf("--");
  return [command, ...args.slice(0, end), ...row.split("`").at(-2).split(" "), ...args.slice(end)];
}

test("the server works in its directory, and reads a key only without the sandbox", async (t) => {
  const server = await connect(t, [command, ...args]);
  assert.equal(await server.read("~/notes/todo"), "buy milk");
  assert.match(await server.write("~/notes/new", "text"), /Success/);
  assert.equal(read("~/notes/new"), "text");
  assert.match(await server.read("~/.ssh/id_ed25519"), /ENOENT|does not exist/);
  assert.match(await server.read("~/project/README"), /ENOENT|does not exist/);
  await server.close();
  assert.deepEqual(await Sandbox.list(), []);

  const unconfined = await connect(t, args.slice(args.indexOf("--") + 1));
  assert.equal(await unconfined.read("~/.ssh/id_ed25519"), SECRET);
});

test("each row of the table does what it says", async (t) => {
  const reader = await connect(t, withRow("Only read"));
  assert.equal(await reader.read("~/notes/todo"), "buy milk");
  assert.match(await reader.write("~/notes/new", ""), /EROFS/);

  write("~/papers/one", "a paper");
  assert.equal(await (await connect(t, withRow("Read another"))).read("~/papers/one"), "a paper");

  write("~/notes/private/diary", "dear diary");
  assert.match(await (await connect(t, withRow("Not see"))).read("~/notes/private/diary"), /EACCES|ENOENT/);

  const server = await connect(t, withRow("Get a variable"), { NOTES_TOKEN: "listed", OTHER_TOKEN: "unlisted" });
  assert.deepEqual((await server.read("/proc/self/environ")).match(/\w+_TOKEN=\w+/g), ["NOTES_TOKEN=listed"]);
});

test("its changes can be held back, and applied", async (t) => {
  const server = await connect(t, withRow("Have its changes"));
  await server.write("~/notes/new", "text\n");
  await server.close();
  assert.ok(!exists("~/notes/new"));
  assert.match((await run(["sh", "-ec", block("mcp.md", "sandbox-run apply")])).stdout, /\+text/);
  assert.equal(read("~/notes/new"), "text\n");
});

test("Claude Code takes the page's command, and calls the confined server", async () => {
  host(`ln -s ${SUITE}/node_modules/@anthropic-ai/claude-agent-sdk-linux-${process.arch}/claude ~/.local/bin`);
  const calls = ["~/notes/todo", "~/.ssh/id_ed25519"].map((file) => ({
    name: "mcp__files__read_text_file",
    input: { path: at(file) },
  }));
  const model = ["python3", `${SUITE}/given/scripted_model.py`, JSON.stringify(calls)];
  const script = `${block("mcp.md", "claude mcp add")} cd ~/notes; claude --print Read --add-dir ~ --allowedTools mcp__files < /dev/null`;
  const env = { ...process.env, ANTHROPIC_API_KEY: "dummy-key", ANTHROPIC_BASE_URL: "http://127.0.0.1:8080" };
  const { stdout } = await run([...OFFLINE, ...model, "sh", "-ec", script], { env });
  assert.match(stdout, /finished: .*buy milk.*(ENOENT|does not exist)/);
  assert.ok(!stdout.includes(SECRET));
});
