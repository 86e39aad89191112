// A sandbox that lasts, and the calls into it.

import { randomBytes } from "node:crypto";
import path from "node:path";

import { RefusedError, unless } from "./errors.ts";
import { EventLog } from "./events.ts";
import { launch, type LaunchOptions } from "./launch.ts";
import { MIB, Output } from "./output.ts";
import { type Data, Process, type SpawnOptions } from "./process.ts";
import type { AccessRequest, Answer, Result, Running, SandboxEvent } from "./reports.ts";
import { type Abortable, duration, flags, Runner, type RunnerOptions } from "./runner.ts";
import { Work } from "./work.ts";

export interface SandboxOptions extends LaunchOptions, Abortable {
  /** Ends it after this many milliseconds without a command or a copy. */
  idle?: number;
  /** Records its events, for `events()`. */
  events?: boolean;
}

export interface ExecOptions<Text extends boolean = true> extends SpawnOptions<Text> {
  /** All of the command's standard input. */
  input?: string | Uint8Array;
}

export interface ReadOptions<Text extends boolean = true> extends Abortable {
  /** Whether the file is decoded as UTF-8, which is the default, or left as bytes. */
  text?: Text;
  /** A larger file is an error. The default is 128 MiB. */
  maxBytes?: number;
}

export interface WriteOptions extends Abortable {
  /** Whether missing directories are made, as they are by default. */
  parents?: boolean;
}

export interface FollowOptions extends Abortable {
  /** Goes on until the sandbox ends. */
  follow?: boolean;
}

export class Sandbox extends Work implements AsyncDisposable {
  #log: EventLog | undefined;
  #closing: Promise<void> | undefined;

  /** Starts a sandbox, or inside one a sub-agent. It ends with this process at the latest. */
  static async open({ idle, events, signal, ...options }: SandboxOptions = {}): Promise<Sandbox> {
    const name = options.name ?? `node-${randomBytes(6).toString("hex")}`;
    const { runner, args, policy } = launch({ ...options, name });
    const log = events ? new EventLog() : undefined;
    const output = new Output(MIB);
    const started = () => (JSON.parse(output.bytes().toString()) as { id: string }).id;
    let sandbox;
    try {
      const own = flags({ json: true, idle: duration(idle), events: log?.path });
      await runner.call(["start", ...own, ...args], { extra: policy, signal, output });
      sandbox = new Sandbox(runner, started());
      sandbox.#log = log;
    } catch (error) {
      // It may have come up just before the abort. Until `start` has printed, it ends by itself, and a name that we
      // were given could be another sandbox's.
      const hasPrinted = output.bytes().length > 0;
      if (signal?.aborted && (hasPrinted || options.name === undefined)) {
        await new Sandbox(runner, hasPrinted ? started() : name).close();
      }
      throw error;
    } finally {
      log?.unlink();
    }
    if (signal?.aborted) {
      await sandbox.close();
      signal.throwIfAborted();
    }
    return sandbox;
  }

  /** One that somebody else has started, or that has ended and left work. */
  static named(name: string, options: RunnerOptions = {}): Sandbox {
    if (!/^\w[\w./-]*$/.test(name)) {
      throw new RefusedError({ kind: "usage", message: `${JSON.stringify(name)} cannot be the name of a sandbox` });
    }
    return new Sandbox(new Runner(options), name);
  }

  /** The sandboxes that are running, parents first. */
  static async list(options: RunnerOptions = {}): Promise<Running[]> {
    return new Runner(options).json(["ps", "--json"]);
  }

  /** Starts a command, for streaming in either direction. */
  spawn<Text extends boolean = true>(argv: readonly string[], options: SpawnOptions<Text> = {}): Process<Text> {
    return new Process(this.runner, this.name, argv, options);
  }

  /** Runs a command to its end. What it leaves in the background lives on. */
  async exec<Text extends boolean = true>(
    argv: readonly string[],
    { input = "", ...options }: ExecOptions<Text> = {},
  ): Promise<Result<Data<Text>>> {
    const bytes = asBytes(input);
    const command = this.spawn(argv, options);
    void command.write(bytes);
    command.closeStdin();
    return command.wait();
  }

  /** Runs a script with the sandbox's `/bin/sh`. */
  shell<Text extends boolean = true>(script: string, options?: ExecOptions<Text>): Promise<Result<Data<Text>>> {
    return this.exec(["/bin/sh", "-c", "--", script], options);
  }

  /** Reads a file with the rights of the sandbox's commands. */
  async read<Text extends boolean = true>(file: string, options: ReadOptions<Text> = {}): Promise<Data<Text>> {
    const { text, maxBytes = 128 * MIB, signal } = options;
    const bytes = await this.runner.call(["cp", "--", `${this.name}:${file}`, "-"], { file, maxBytes, signal });
    return (text === false ? bytes : bytes.toString()) as Data<Text>;
  }

  /** Writes a file with the rights of the sandbox's commands. It appears whole. */
  async write(file: string, data: string | Uint8Array, { parents = true, signal }: WriteOptions = {}): Promise<void> {
    const args = ["cp", ...flags({ parents, "if-writable": true }), "--", "-", `${this.name}:${file}`];
    await this.runner.call(args, { input: asBytes(data), file, signal });
  }

  /** Copies a file or a directory of the host's in, as `cp -r` would. */
  async upload(source: string, target: string, { signal }: Abortable = {}): Promise<void> {
    await this.runner.call(["cp", "--", onHost(source), `${this.name}:${target}`], { file: source, signal });
  }

  /** Copies a file or a directory out to the host, as `cp -r` would. */
  async download(source: string, target: string, { signal }: Abortable = {}): Promise<void> {
    await this.runner.call(["cp", "--", `${this.name}:${source}`, onHost(target)], { file: source, signal });
  }

  /** Adds a directory of the host's, until the sandbox ends. */
  async grant(directory: string, { readOnly }: { readOnly?: boolean } = {}): Promise<void> {
    await this.runner.call(["grant", "--quiet", ...flags({ ro: readOnly }), "--", this.name, directory]);
  }

  async allowHost(host: string): Promise<void> {
    await this.runner.call(["grant", "--quiet", `--allow-host=${host}`, "--", this.name]);
  }

  async denyHost(host: string): Promise<void> {
    await this.runner.call(["grant", "--quiet", `--deny-host=${host}`, "--", this.name]);
  }

  /** Its events and its sub-agents', from the first one on. It must have been opened with `events: true`. */
  async *events({ follow, signal }: FollowOptions = {}): AsyncGenerator<SandboxEvent, void> {
    if (!this.#log) {
      const [message, remedy] = [`the events of ${this.name} are not recorded`, "open it with `events: true`"];
      throw new RefusedError({ kind: "usage", message, remedy });
    }
    const watch = follow ? this.#watch(signal) : undefined;
    try {
      yield* this.#log.read(() => watch?.ended.aborted === false, signal);
      await watch?.finish();
    } finally {
      watch?.stop();
    }
  }

  /** What it and its sub-agents have asked for and not been answered, oldest first. */
  async *requests({ follow, signal }: FollowOptions = {}): AsyncGenerator<AccessRequest, void> {
    const watch = follow ? this.#watch(signal) : undefined;
    try {
      // Another run that does not answer makes the status 125, and is only a warning here.
      const requests = watch
        ? this.runner.follow<AccessRequest>(["requests", "--json", "--follow"], watch.ended)
        : await this.runner.json<AccessRequest[]>(["requests", "--json"], { signal, takesAnyStatus: true });
      for await (const request of requests) {
        if (`${request.run}/`.startsWith(`${this.name}/`)) {
          yield request;
        }
      }
      await watch?.finish();
    } finally {
      watch?.stop();
    }
  }

  /** Grants a request. One with `must_be_named` needs its target as `path`. */
  async approve(id: string, { readOnly, path }: { readOnly?: boolean; path?: string } = {}): Promise<Answer> {
    const named = path === undefined ? [] : [path];
    return this.runner.json(["approve", "--quiet", "--json", ...flags({ ro: readOnly }), "--", id, ...named]);
  }

  /** Refuses a request. The sandbox is told why. */
  async refuse(id: string, why?: string): Promise<Answer> {
    return this.runner.json(["refuse", "--quiet", "--json", ...flags({ why }), "--", id]);
  }

  /** Ends its processes, and returns when its work has been put away. Further calls do nothing. */
  close(): Promise<void> {
    return (this.#closing ??= this.#stop().catch((error: unknown) => {
      this.#closing = undefined;
      throw error;
    }));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #stop(): Promise<void> {
    if ((await this.runner.call(["stop", "--", this.name]).catch(unless("not-running", null))) === null) {
      // It has ended by itself, and nobody has heard yet what it left. One that never ran has nothing to say.
      await this.runner.call(["wait", "--", this.name], { takesAnyStatus: true }).catch(() => undefined);
    }
  }

  /** `ended` is aborted once the sandbox has ended, in whatever way. `finish` throws if that was not the cause. */
  #watch(signal: AbortSignal | undefined) {
    signal?.throwIfAborted();
    const watch = new AbortController();
    const stop = () => {
      signal?.removeEventListener("abort", stop);
      watch.abort();
    };
    signal?.addEventListener("abort", stop);
    // The warnings are for `close` to pass on.
    const silent = new Runner({ binary: this.runner.binary, onWarning: () => undefined });
    const waiting = silent.call(["wait", "--", this.name], { takesAnyStatus: true, signal: watch.signal });
    waiting.then(stop, stop);
    const finish = async () => {
      signal?.throwIfAborted();
      await waiting;
    };
    return { ended: watch.signal, stop, finish };
  }
}

/** `cp` would take `-` for a stream, and `a:b` for a path in a sandbox. */
function onHost(file: string): string {
  return path.isAbsolute(file) ? file : `./${file}`;
}

/** Throws before anything has started, which would then wait for its input for ever. */
function asBytes(data: string | Uint8Array): Uint8Array {
  if (typeof data !== "string" && !(data instanceof Uint8Array)) {
    throw new TypeError(`data must be a string or a Uint8Array, not ${typeof data}`);
  }
  return typeof data === "string" ? Buffer.from(data) : data;
}
