// What must compile, and what must not. It is never run.

import { query } from "@anthropic-ai/claude-agent-sdk";
import { Sandbox } from "sandbox-run";
import { sandboxed } from "sandbox-run/claude-agent-sdk";

query({ prompt: "", options: { spawnClaudeCodeProcess: sandboxed({ network: { mode: "proxy" } }) } });

await using box = await Sandbox.open({ profile: ["ci"], paths: { hide: [".env"] }, limits: { memory: "1G" } });
(await box.exec(["true"])).stdout satisfies string;
(await box.exec(["true"], { text: false })).stdout satisfies Buffer;
(await box.read("file", { text: false })) satisfies Buffer;
for await (const { data } of box.spawn(["true"])) {
  data satisfies string;
}

// @ts-expect-error A command is a list.
await box.exec("true");
// @ts-expect-error The key is `copy_on_write`.
await Sandbox.open({ cow: true });
// @ts-expect-error There is no such mode.
await Sandbox.open({ network: { mode: "bridge" } });
