// From a sandbox's options to the runner's arguments.

import { ownCode } from "./binary.ts";
import type { Profile } from "./profile.ts";
import { flags, Runner, type RunnerOptions } from "./runner.ts";

/** The keys of a profile, spelled as there and with the meaning of flags, and these. */
export interface LaunchOptions extends Omit<Profile, "commands" | "description" | "extends">, RunnerOptions {
  /** Names or files. The default is `dev`, and inside a sandbox its policy. */
  profile?: string | readonly string[];
  name?: string;
  /** More arguments for the runner, for what has no key. */
  flags?: readonly string[];
}

/**
 * The sandbox ends with this process, and cannot change the client. `policy` must be sent to descriptor 3: other
 * users can read arguments, and it may hold a variable's value.
 * @internal
 */
export function launch({ profile, name, flags: more = [], binary, onWarning, ...policy }: LaunchOptions) {
  const runner = new Runner({ binary, onWarning });
  const own = flags({ profile, name, owner: process.pid, caller: ownCode(runner.binary), policy: "/dev/fd/3" });
  return { runner, args: [...own, ...more], policy: JSON.stringify(policy) };
}
