// A sandbox's event log, read as it grows.

import { close, mkdtempSync, openSync, read, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

import type { SandboxEvent } from "./reports.ts";

const POLL_MS = 25;

/** The events can be read after the sandbox has ended, so the file is open for as long as somebody could ask. */
const unreachable = new FinalizationRegistry<number>((descriptor) => {
  close(descriptor, () => undefined);
});

/** A file and not a pipe, so that events which nobody reads take no memory and are not dropped. */
export class EventLog {
  readonly path = path.join(mkdtempSync(path.join(tmpdir(), "sandbox-run-events-")), "events");
  readonly #descriptor = openSync(this.path, "wx+", 0o600);

  constructor() {
    unreachable.register(this, this.#descriptor);
  }

  /** Once the runner has it open, it needs no name. Without one it is gone even if this process is killed. */
  unlink(): void {
    rmSync(path.dirname(this.path), { recursive: true, force: true });
  }

  /** Yields the events from the first one on. At the end of the file it waits for as long as `expectsMore` holds. */
  async *read(expectsMore: () => boolean, signal: AbortSignal | undefined): AsyncGenerator<SandboxEvent, void> {
    const [buffer, decoder] = [Buffer.alloc(64 << 10), new TextDecoder()];
    let [position, unfinished] = [0, ""];
    for (;;) {
      signal?.throwIfAborted();
      // Asked before the read, so that what is written in between is not lost.
      const isLast = !expectsMore();
      const { bytesRead } = await promisify(read)(this.#descriptor, buffer, 0, buffer.length, position);
      position += bytesRead;
      const lines = (unfinished + decoder.decode(buffer.subarray(0, bytesRead), { stream: true })).split("\n");
      unfinished = lines.pop() ?? "";
      yield* lines.map((line) => JSON.parse(line) as SandboxEvent);
      if (bytesRead === 0) {
        if (isLast) {
          return;
        }
        await sleep(POLL_MS);
      }
    }
  }
}
