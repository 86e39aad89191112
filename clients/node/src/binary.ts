// Which sandbox-run program the client runs.

import { accessSync, constants } from "node:fs";
import path from "node:path";
import { fileURLToPath } from "node:url";

import { UnsupportedError } from "./errors.ts";

/** Inside a sandbox, only the binary that made it is sure to speak its protocol. */
const INSIDE = "/dev/sandbox-run/bin/sandbox-run";

const PACKAGE = path.resolve(fileURLToPath(import.meta.url), "../..");
const BUNDLED = path.join(PACKAGE, "bin/sandbox-run");

/** Kept, because a sandbox may be able to write a directory on PATH, such as `node_modules/.bin`. */
let found: string | undefined;

function canRun(file: string): boolean {
  try {
    accessSync(file, constants.X_OK);
    return true;
  } catch {
    return false;
  }
}

/** The path of `sandbox-run`: `$SANDBOX_RUN_BIN`, else a sandbox's own, else this package's, else the one on PATH. */
export function binaryPath(): string {
  const { SANDBOX_RUN_BIN: named, PATH: searched = "" } = process.env;
  if (named) {
    return path.resolve(named);
  }
  found ??= [INSIDE, BUNDLED, ...searched.split(":").map((directory) => `${directory}/sandbox-run`)]
    .filter((file) => path.isAbsolute(file))
    .find(canRun);
  if (found === undefined) {
    throw new UnsupportedError({
      kind: "unsupported",
      message: `cannot find sandbox-run at ${BUNDLED} or on PATH`,
      remedy: "keep the package out of your bundle, or set SANDBOX_RUN_BIN",
    });
  }
  return found;
}

/**
 * What the host runs again while a sandbox lives, and the sandbox therefore must not change.
 * @internal
 */
export function ownCode(binary: string): string[] {
  // In a bundle, the directory above this file is somebody else's.
  return [...(canRun(BUNDLED) ? [PACKAGE] : []), ...(path.isAbsolute(binary) ? [binary] : [])];
}
