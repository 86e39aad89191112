/// <reference types="node" preserve="true" />
/// <reference lib="esnext.disposable" preserve="true" />

export { binaryPath } from "./binary.ts";
export {
  CommandFailedError,
  ConflictError,
  FileError,
  NotRunningError,
  RefusedError,
  SandboxError,
  TimedOutError,
  TooLargeError,
  UnsupportedError,
} from "./errors.ts";
export type { LaunchOptions } from "./launch.ts";
export type { Chunk, Process, SpawnOptions } from "./process.ts";
export type { Profile } from "./profile.ts";
export type * from "./reports.ts";
export type { RunnerOptions } from "./runner.ts";
export { Sandbox } from "./sandbox.ts";
export type { ExecOptions, FollowOptions, ReadOptions, SandboxOptions, WriteOptions } from "./sandbox.ts";
export type { ApplyOptions } from "./work.ts";
