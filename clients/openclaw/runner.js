// The Node client, for the sandbox-run program that the plugin's config names.

/** @import { SandboxOptions } from "./client/index.ts" */
import { Sandbox, SandboxError } from "./client/index.ts";

export class Runner {
  /** @param {string} command */
  constructor(command) {
    this.command = command;
  }

  /** @param {SandboxOptions} options */
  open(options) {
    return Sandbox.open({ ...options, binary: this.command }).catch(withRemedy);
  }

  /** @param {string} name */
  async isRunning(name) {
    const running = await Sandbox.list({ binary: this.command }).catch(withRemedy);
    return running.some(({ id }) => id === name);
  }

  /**
   * Returns when the sandbox is gone, and its work has been put away. Whoever follows its log has the warnings.
   * @param {string} name
   */
  async stop(name) {
    if (await this.isRunning(name)) {
      await Sandbox.named(name, { binary: this.command, onWarning: () => {} }).close();
    }
  }
}

/**
 * @param {unknown} error
 * @returns {never}
 */
function withRemedy(error) {
  const isGone = error instanceof SandboxError && error.kind === "cannot-run";
  throw isGone ? new Error(`${error.message}; run \`sandbox-run setup openclaw\` again`) : error;
}

/**
 * @param {{ stderr: Buffer }} result
 * @param {string} fallback
 */
export function failure({ stderr }, fallback) {
  return new Error(stderr.toString().trim() || fallback);
}
