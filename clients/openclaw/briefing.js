// What a sub-agent is told of its sandbox: how to ask for more.

/** @import { PluginApi } from "openclaw/plugin-sdk/sandbox" */
/** @import { Sandboxes } from "./sandboxes.js" */

const BRIEFING = `## Asking for more
Your tools run in sandbox-run, not in Docker. Paths are the host's, and one that you were not given looks missing or read-only.
Do not look for a way around a denial. If the task needs more, ask for it with exec:

    sandbox-run ask --grant PATH --why 'what for' --wait 5m

Use --grant-ro PATH if reading will do, and --allow-host HOST for a host that the proxy has refused. A person answers elsewhere.
Status 0: granted, and it holds at once for exec and the file tools. Status 1: refused, which is final.
Status 2: no answer yet. Ask again to wait on, or go on without it and say what you asked for.`;

/**
 * OpenClaw has asked the backend for a session's sandbox by the time that it builds the prompt.
 * @param {PluginApi} api
 * @param {Sandboxes} sandboxes
 */
export function briefSubagents(api, sandboxes) {
  api.on("before_prompt_build", (_, { sessionKey }) =>
    sessionKey !== undefined && sandboxes.serves(sessionKey) ? { appendSystemContext: BRIEFING } : undefined,
  );
}
