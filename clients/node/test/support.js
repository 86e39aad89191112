// What the tests share. scripts/test-node runs them beside an installed copy of the package.

import { execFile, execFileSync } from "node:child_process";
import fs from "node:fs";
import { tmpdir } from "node:os";
import path from "node:path";
import { afterEach, beforeEach } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import { Sandbox } from "sandbox-run";

/** The directory of the tests, with `node_modules` and what the script has put in `given`. */
export const SUITE = path.dirname(fileURLToPath(import.meta.url));
export const SECRET = "the-private-key";
export const ENOENT = /No such file or directory/;

/** The runner's warnings in this test. */
export const warnings = [];
export const onWarning = (line) => warnings.push(line);

beforeEach(() => {
  process.env.HOME = fs.mkdtempSync(path.join(tmpdir(), "home-"));
  write("~/.ssh/id_ed25519", SECRET);
  write("~/project/README", "hello\n");
  process.chdir(at("~/project"));
  warnings.length = 0;
});

afterEach(async () => {
  const tops = (await Sandbox.list()).filter(({ parent }) => parent === null);
  await Promise.all(tops.map(({ id }) => Sandbox.named(id, { onWarning }).close()));
});

export const at = (file) => path.resolve(file.replace(/^~/, process.env.HOME));
export const read = (file) => fs.readFileSync(at(file), "utf8");
export const exists = (file) => fs.existsSync(at(file));

export function write(file, text) {
  fs.mkdirSync(path.dirname(at(file)), { recursive: true });
  fs.writeFileSync(at(file), text);
}

export const open = (options) => Sandbox.open({ profile: "ci", onWarning, ...options });

/** Runs a script on the host, and returns its output. */
export const host = (script) => execFileSync("sh", ["-ec", script], { encoding: "utf8" });
export const run = ([program, ...args], options) => promisify(execFile)(program, args, options);

/** The start of a command line that gives the rest a network of its own. */
export const OFFLINE = ["unshare", "--net", ...(process.getuid() === 0 ? [] : ["--map-current-user", "--keep-caps"])];

/** The arguments that make Node run `code` as a module that is beside the tests. */
export function program(code) {
  const file = path.join(fs.mkdtempSync(at("~/program-")), "main.mjs");
  fs.writeFileSync(file, code);
  fs.symlinkSync(path.join(SUITE, "node_modules"), path.join(file, "../node_modules"));
  return [process.execPath, file];
}

export async function eventually(condition) {
  for (const deadline = Date.now() + 60_000; !(await condition()); await sleep(20)) {
    if (Date.now() > deadline) {
      throw new Error(`it never held that ${condition}`);
    }
  }
}

export async function all(iterable) {
  const items = [];
  for await (const item of iterable) {
    items.push(item);
  }
  return items;
}

/** Whether a process holds the lock on a file of the project. */
export function isLocked(file) {
  return host(`flock -n ${file} echo free || true`) === "";
}

/** The block of code in a page of the manual that holds `text`. */
export function block(page, text) {
  const blocks = read(`${SUITE}/given/${page}`).split("```");
  const found = blocks.filter((code, index) => index % 2 === 1 && code.includes(text));
  if (found.length !== 1) {
    throw new Error(`${found.length} blocks of ${page} hold ${text}`);
  }
  return found[0].slice(found[0].indexOf("\n") + 1);
}
