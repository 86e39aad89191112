import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";

import { ConflictError, TooLargeError } from "sandbox-run";

import { at, exists, host, open, read, SECRET, warnings, write } from "./support.js";

test("files are written and read, whatever their names", async () => {
  const [box, bytes] = [await open(), randomBytes(1 << 20)];
  for (const name of ["-", "--help", "a:b", "new/deep/$(touch ran) 'x'\n*", "/tmp/.private"]) {
    await box.write(name, bytes);
    assert.ok(bytes.equals(await box.read(name, { text: false })), name);
    assert.ok(name.startsWith("/") || exists(name), name);
  }
  await box.write("empty", "");
  assert.deepEqual([await box.read("empty"), await box.read("README"), exists("ran")], ["", "hello\n", false]);
});

test("a file that cannot be reached has Node's code for why", async () => {
  host("ln -s ~/.ssh/id_ed25519 link; mkdir directory; touch fixed; chmod a-w fixed");
  const [box, failure] = [await open(), (code) => ({ name: "FileError", code })];
  await assert.rejects(box.read("link"), failure("ENOENT"));
  await assert.rejects(box.read(at("~/.ssh/id_ed25519")), failure("ENOENT"));
  await assert.rejects(box.read("directory"), failure("EISDIR"));
  await assert.rejects(box.write("missing/file", "", { parents: false }), failure("ENOENT"));
  await assert.rejects(box.write("fixed", "new"), failure("EACCES"));
  await assert.rejects((await open({ profile: "review" })).write("README", randomBytes(1 << 20)), failure("EROFS"));
  await assert.rejects(box.write("README", undefined), TypeError);
  assert.equal(read("README"), "hello\n");
  assert.equal(await (await open({ home: { read: [".ssh"] } })).read("link"), SECRET);
});

test("a file past the limit is refused", async () => {
  const box = await open();
  host("truncate -s 100G huge");
  assert.equal(await box.read("README", { maxBytes: 6 }), "hello\n");
  await assert.rejects(box.read("README", { maxBytes: 5 }), TooLargeError);
  await assert.rejects(box.read("huge"), { name: "TooLargeError", message: `huge exceeds ${128 << 20} bytes` });
});

test("directories are copied in and out", async () => {
  const box = await open();
  write("a:b/deep/file", "text");
  await box.upload("a:b", "/tmp/.copy");
  await box.download("/tmp/.copy", "-");
  assert.equal(read("-/deep/file"), "text");
});

test("a grant reaches a running sandbox", async () => {
  write("~/data/file", "data");
  write("~/library/file", "library");
  const box = await open();
  await assert.rejects(box.read(at("~/data/file")), { code: "ENOENT" });
  await box.grant(at("~/data"));
  await box.grant("../library", { readOnly: true });
  await box.write(at("~/data/file"), await box.read(at("~/library/file")));
  assert.equal(read("~/data/file"), "library");
  await assert.rejects(box.write(at("~/library/file"), ""), { code: "EROFS" });
});

async function worker(script) {
  const box = await open({ copy_on_write: true });
  await box.shell(script, { check: true });
  await assert.rejects(box.diff(), { remedy: /stop/ });
  await box.close();
  return box;
}

test("work is held back, shown, applied and taken back", async () => {
  const box = await worker("echo goodbye > README; printf '\\351\\n' > latin");
  assert.equal(read("README"), "hello\n");
  assert.match(await box.diff({ paths: ["README"] }), /-hello\n\+goodbye\n$/);
  assert.ok((await box.diff({ text: false })).includes(Buffer.from("+\xe9\n", "latin1")));
  assert.deepEqual(
    (await box.changes()).map(({ path }) => path),
    ["README", "latin"],
  );
  assert.equal((await box.apply({ check: true })).written, false);

  assert.deepEqual((await box.apply({ paths: ["README"] })).applied, [at("README")]);
  assert.deepEqual([read("README"), exists("latin")], ["goodbye\n", false]);
  await box.undo();
  assert.equal(read("README"), "hello\n");
  await box.discard();
  assert.deepEqual([await box.diff(), await box.changes(), (await box.apply()).applied], ["", [], []]);
  await box.discard();
});

test("a conflict throws, and changes nothing", async () => {
  const box = await worker("echo theirs > README; echo new > new");
  write("README", "mine\n");
  const error = await box.apply().catch((error) => error);
  assert.ok(error instanceof ConflictError);
  assert.deepEqual(
    error.report.conflicts.map(({ path }) => path),
    [at("README")],
  );
  assert.deepEqual([read("README"), exists("new")], ["mine\n", false]);
  assert.equal((await box.apply({ check: true })).conflicts.length, 1);
  assert.deepEqual((await box.apply({ partial: true })).applied, [at("new")]);
  assert.equal((await box.apply({ theirs: true })).done, true);
  write("README", "later\n");
  await assert.rejects(box.undo(), ConflictError);
});

test("what is left in /tmp is rescued, with a warning", async () => {
  const box = await open();
  await box.write("/tmp/draft", "an idea\n");
  await box.close();
  assert.match(warnings.join("\n"), /left work/);
  assert.match(await box.diff(), /\+an idea/);
});
