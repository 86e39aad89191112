// The installed package's types, as a user's compiler sees them.

import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";

import { block, exists, run, SUITE, write } from "./support.js";

test("its types fit the SDK's and reject mistakes, and `await using` closes", async () => {
  fs.symlinkSync(`${SUITE}/node_modules`, "node_modules");
  write("manual.mts", block("node.md", "await using"));
  fs.copyFileSync(`${SUITE}/types.mts`, "types.mts");
  const tsc = [
    "node",
    `${SUITE}/node_modules/typescript/bin/tsc`,
    "--strict",
    "--module",
    "nodenext",
    "--target",
    "es2022",
  ];
  // The package's own declarations are checked too. The SDK's are not ours to check.
  await run([...tsc, "manual.mts"]).catch((error) => assert.fail(error.stdout));
  await run([...tsc, "--noEmit", "--skipLibCheck", "types.mts"]).catch((error) => assert.fail(error.stdout));
  fs.appendFileSync("manual.mjs", "console.log(await Sandbox.list());");
  const { stdout } = await run(["node", "manual.mjs"]);
  assert.equal(stdout, "0 42\n\n[]\n");
  assert.ok(exists("answer.js"));
});
