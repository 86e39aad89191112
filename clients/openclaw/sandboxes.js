// The gateway's sandboxes, and when a sub-agent's ends.

/** @import { AgentEvent } from "openclaw/plugin-sdk/sandbox" */
/** @import { Definition } from "./sandbox.js" */
import { Sandbox } from "./sandbox.js";

/** OpenClaw may still fetch a file through the handle of a sub-agent that has ended, but not this much later. */
const FORGET_AFTER_MS = 24 * 3600 * 1000;

export class Sandboxes {
  /** @type {Map<string, Sandbox>} */
  #byName = new Map();
  /**
   * The id of the turn that each session is in.
   * @type {Map<string, string>}
   */
  #working = new Map();
  /**
   * Since when each sub-agent has been between turns, the longest one first.
   * @type {Map<string, number>}
   */
  #resting = new Map();

  /** @param {Definition} definition */
  get(definition) {
    this.#forgetOld();
    const sandbox = this.#byName.get(definition.name) ?? new Sandbox(definition, () => this.#freeSlot());
    this.#byName.set(definition.name, sandbox);
    return sandbox;
  }

  /** @param {string} subagent */
  serves(subagent) {
    return this.#of(subagent).length > 0;
  }

  /** @param {AgentEvent} event */
  observe({ stream, sessionKey, runId, data }) {
    if (stream !== "lifecycle" || !sessionKey) {
      return;
    }
    if (data.phase === "start") {
      this.#working.set(sessionKey, runId);
      this.#resting.delete(sessionKey);
    } else if (data.phase === "end" || data.phase === "error") {
      this.#rest(sessionKey, runId);
    }
  }

  /**
   * @param {string} subagent
   * @param {string | undefined} runId
   */
  async end(subagent, runId) {
    if (this.#rest(subagent, runId)) {
      await Promise.all(this.#of(subagent).map((sandbox) => sandbox.stop()));
    }
  }

  async endAll() {
    await Promise.all([...this.#byName.values()].map((sandbox) => sandbox.stop()));
  }

  /**
   * Notes the end of a turn. Word of it can come late, so it returns false if the session is in another by now.
   * @param {string} session
   * @param {string | undefined} runId
   */
  #rest(session, runId) {
    if (runId !== undefined && (this.#working.get(session) ?? runId) !== runId) {
      return false;
    }
    this.#working.delete(session);
    if (this.#of(session).length > 0 && !this.#resting.has(session)) {
      this.#resting.set(session, Date.now());
    }
    return true;
  }

  /** Sub-agents that wait for their children would otherwise hold the slots that those children need. */
  #freeSlot() {
    const running = [...this.#byName.values()].filter(({ isUp }) => isUp);
    const [sandbox] = [...this.#resting.keys()].flatMap((key) => running.filter(({ subagent }) => subagent === key));
    sandbox?.logger.info(`stopping ${sandbox.name}, which is between turns, to free its slot`);
    void sandbox?.stop();
  }

  #forgetOld() {
    for (const [subagent, since] of this.#resting) {
      if (Date.now() - since < FORGET_AFTER_MS) {
        return;
      }
      const sandboxes = this.#of(subagent);
      if (!sandboxes.some(({ isUp }) => isUp)) {
        for (const { name } of sandboxes) {
          this.#byName.delete(name);
        }
        this.#resting.delete(subagent);
      }
    }
  }

  /** @param {string} subagent */
  #of(subagent) {
    return [...this.#byName.values()].filter((sandbox) => sandbox.subagent === subagent);
  }
}
