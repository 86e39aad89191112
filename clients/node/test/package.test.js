// The tarball, as a user installs it.

import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";

import { Sandbox } from "sandbox-run";

import { at, ENOENT, host, read, run, SUITE, write } from "./support.js";

/** Installs it in the project, and returns a way to run scripts there with no other program than these. */
async function install() {
  fs.mkdirSync(at("~/.local/bin"), { recursive: true });
  host('for name in node npm npx sh ls cat mv; do ln -s "$(command -v $name)" ~/.local/bin; done');
  const env = { HOME: at("~"), PATH: at("~/.local/bin"), npm_config_offline: "true" };
  const shell = async (script) => (await run(["/bin/sh", "-ec", script], { env })).stdout;
  write("package.json", "{}");
  await shell(`! command -v cargo; npm install ${SUITE}/given/sandbox-run-*.tgz`);
  return shell;
}

test("it installs with no cargo and no dependency, and is all that the example needs", async () => {
  const shell = await install();
  assert.deepEqual(Object.keys(JSON.parse(read("package-lock.json")).packages), ["", "node_modules/sandbox-run"]);
  const { version } = JSON.parse(read("node_modules/sandbox-run/package.json"));
  assert.equal(await shell("npx sandbox-run --version"), `sandbox-run ${version}\n`);
  assert.equal(await shell("npx sandbox-run -- cat README"), "hello\n");

  const output = await shell(`cat ${SUITE}/given/workers.mjs > workers.mjs; node workers.mjs`);
  assert.match(output, ENOENT);
  assert.doesNotMatch(output, /id_ed25519/);
  assert.deepEqual([read("api.txt"), read("web.txt")], ["done\n", "done\n"]);
  assert.deepEqual(await Sandbox.list(), []);

  // The project holds the program that the host runs next.
  write(
    "replace.mjs",
    `
    import { Sandbox } from "sandbox-run";
    const box = await Sandbox.open();
    for (const script of process.argv.slice(2)) console.log((await box.shell(script)).stderr || "done");`,
  );
  const attempts = [
    "mv node_modules/sandbox-run/bin/sandbox-run node_modules/sandbox-run/bin/old",
    "echo >> node_modules/sandbox-run/dist/index.js",
    "mv node_modules/sandbox-run node_modules/old",
    "mv node_modules old",
    "echo > node_modules/other",
  ];
  const answers = await shell(`node replace.mjs ${attempts.map((script) => `'${script}'`).join(" ")}`);
  assert.deepEqual(answers.match(/Read-only|busy|done/g), ["Read-only", "Read-only", "busy", "busy", "done"]);
});
