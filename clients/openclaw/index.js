// The plugin's entry point. `sandbox-run setup openclaw` installs these files.

/** @import { PluginApi } from "openclaw/plugin-sdk/sandbox" */
import { registerSandboxBackend } from "openclaw/plugin-sdk/sandbox";

import { backend, ID } from "./backend.js";
import { briefSubagents } from "./briefing.js";
import { Runner } from "./runner.js";
import { Sandboxes } from "./sandboxes.js";

/** OpenClaw loads the plugin more than once, and anew when the config changes. */
const SHARED = Symbol.for("sandbox-run.sandboxes");

export default {
  id: ID,
  name: ID,

  /** @param {PluginApi} api */
  register(api) {
    const shared = /** @type {{ [SHARED]?: Sandboxes }} */ (globalThis);
    const sandboxes = (shared[SHARED] ??= new Sandboxes());
    // OpenClaw fires this hook in a second copy of the plugin, which it loads in another mode.
    api.on("subagent_ended", ({ targetSessionKey, runId }) => sandboxes.end(targetSessionKey, runId));
    briefSubagents(api, sandboxes);
    if (api.registrationMode !== "full") {
      return;
    }
    const { command = ID, args = [] } = api.pluginConfig ?? {};
    const unregister = registerSandboxBackend(
      ID,
      backend({ runner: new Runner(command), args, sandboxes, logger: api.logger }),
    );
    const unsubscribe = api.runtime.events.onAgentEvent((event) => sandboxes.observe(event));
    api.on("gateway_stop", async ({ reason }) => {
      // A change of the config fires this too, and must not end the sessions' background processes.
      if (reason !== "plugin replacement") {
        await sandboxes.endAll();
      }
    });
    api.lifecycle.registerRuntimeLifecycle({
      id: ID,
      cleanup({ reason, sessionKey, runId }) {
        if (sessionKey === undefined && runId === undefined && (reason === "disable" || reason === "restart")) {
          unregister();
          unsubscribe();
        }
      },
    });
  },
};
