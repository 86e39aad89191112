// One lasting sandbox. It starts with the first call, and again with the first one after it has ended.

/** @import { Logger, Result, Script } from "openclaw/plugin-sdk/sandbox" */
/** @import { Sandbox as Client } from "./client/index.ts" */
/** @import { Runner } from "./runner.js" */
import { spawn } from "node:child_process";
import { Socket } from "node:net";
import { createInterface } from "node:readline";

import { failure } from "./runner.js";

/** A sandbox chooses how much it prints, and the gateway holds all of it in memory. */
export const MAX_OUTPUT_BYTES = 100 << 20;

/** A start that takes longer than this is taken to wait for a slot. */
const SLOT_PATIENCE_MS = 1000;

/**
 * @typedef {object} Definition
 * @property {string} name
 * @property {string[]} options Those of `start`.
 * @property {string | undefined} subagent Its session's key, if it is a sub-agent's.
 * @property {Runner} runner
 * @property {Logger} logger
 */

export class Sandbox {
  /** @type {{ ready: Promise<Client>, cancel: AbortController } | undefined} */
  #run;
  /** @type {Promise<unknown>} */
  #stopped = Promise.resolve();
  #freeSlot;
  /** Whether it has started, and has not ended since. */
  isUp = false;

  /**
   * @param {Definition} definition
   * @param {() => void} freeSlot
   */
  constructor({ name, options, subagent, runner, logger }, freeSlot) {
    this.name = name;
    this.options = options;
    this.subagent = subagent;
    this.runner = runner;
    this.logger = logger;
    this.#freeSlot = freeSlot;
  }

  /** Waits until it runs. It rejects with sandbox-run's reason if it cannot. */
  ready() {
    if (!this.#run) {
      const cancel = new AbortController();
      const ended = () => {
        if (this.#run?.cancel === cancel) {
          [this.#run, this.isUp] = [undefined, false];
        }
      };
      this.#run = { cancel, ready: this.#start(cancel.signal, ended) };
      this.#run.ready.catch((/** @type {unknown} */ error) => {
        ended();
        if (!cancel.signal.aborted) {
          this.logger.warn(`${this.name} did not start: ${String(error)}`);
        }
      });
    }
    return this.#run.ready;
  }

  /**
   * @param {AbortSignal} signal
   * @param {() => void} ended
   */
  async #start(signal, ended) {
    await this.#stopped;
    // A gateway that was restarted may have left one of this name.
    await this.runner.stop(this.name);
    const waiting = this.subagent ? setInterval(this.#freeSlot, SLOT_PATIENCE_MS) : undefined;
    const onWarning = (/** @type {string} */ line) => this.logger.warn(`${this.name}: ${line}`);
    const client = await this.runner
      .open({ name: this.name, flags: this.options, signal, onWarning })
      .finally(() => clearInterval(waiting));
    this.isUp = !signal.aborted;
    this.#follow(ended);
    return client;
  }

  /**
   * Logs the runner's messages, such as what work it rescued. Their end is the sandbox's, whoever stopped it.
   * @param {() => void} ended
   */
  #follow(ended) {
    const logs = spawn(this.runner.command, ["logs", this.name, "--follow"], { stdio: ["ignore", "pipe", "ignore"] });
    logs.on("error", ended).on("close", ended);
    createInterface(logs.stdout).on("line", (line) => this.logger.warn(`${this.name}: ${line}`));
    // `openclaw agent --local` must be able to exit, which ends the sandbox.
    logs.unref();
    if (logs.stdout instanceof Socket) {
      logs.stdout.unref();
    }
  }

  /** Ends it, or its wait for a slot. */
  async stop() {
    const run = this.#run;
    if (run) {
      [this.#run, this.isUp] = [undefined, false];
      run.cancel.abort();
      this.#stopped = Promise.allSettled([run.ready])
        .then(() => this.runner.stop(this.name))
        .catch((/** @type {unknown} */ error) => this.logger.warn(`${this.name} did not stop: ${String(error)}`));
    }
    await this.#stopped;
  }

  /**
   * @param {Script} script
   * @returns {Promise<Result>}
   */
  async shell({ script, args = [], stdin, signal, allowFailure }) {
    const client = await this.ready();
    const options = /** @type {const} */ ({ input: stdin, signal, text: false, maxOutput: MAX_OUTPUT_BYTES });
    const result = await client.exec(["/bin/sh", "-c", script, "sh", ...args], options);
    if (result.truncated) {
      throw new RangeError(`File exceeds ${MAX_OUTPUT_BYTES} bytes`);
    }
    if (result.status === null || (result.status !== 0 && !allowFailure)) {
      throw failure(result, `a script in ${this.name} ended with ${result.signal ?? `status ${result.status}`}`);
    }
    return { stdout: result.stdout, stderr: result.stderr, code: result.status };
  }
}
