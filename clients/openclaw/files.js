// OpenClaw's file tools. Each operation runs in the sandbox, so the kernel decides what it reaches.

/** @import { Content, FsBridge, Mount, Target } from "openclaw/plugin-sdk/sandbox" */
/** @import { Sandbox } from "./sandbox.js" */
import { homedir } from "node:os";
import path from "node:path";

import { FileError, TooLargeError } from "./client/index.ts";
import { failure } from "./runner.js";
import { MAX_OUTPUT_BYTES } from "./sandbox.js";

const EXISTS = 17;

/** Prints nothing for a missing file. One behind a directory that cannot be searched is an error. */
const STAT = `
above=$1
until [ -e "$above" ]; do above=\${above%/*}; above=\${above:-/}; done
if [ "$above" != "$1" ] && { [ ! -d "$above" ] || [ -x "$above" ]; }; then exit 0; fi
LC_ALL=C exec stat -L -c '%f %s %.3Y' -- "$1"`;

/** The slash makes `find` follow a link, and fail on a file. */
const LIST = `exec find "$1/" -mindepth 1 -maxdepth 1 -printf '%y%f\\0'`;

/** With -C the shell opens with O_EXCL, but it would write to a device or a pipe that is there. */
const CREATE = `
is_there() { [ -e "$1" ] || [ -L "$1" ]; }
is_there "$1" && exit ${EXISTS}
set -C
command exec 3> "$1" || { is_there "$1" && exit ${EXISTS}; exit 1; }
exec cat >&3`;

/**
 * The path in the sandbox of one that OpenClaw names. A sandbox shows each directory at its host path, so the
 * places where OpenClaw expects some of them are aliases.
 * @param {Mount[]} aliases
 * @param {string} named
 */
export function realPath(aliases, named) {
  const alias = aliases.find(({ containerPath }) => `${named}/`.startsWith(`${containerPath}/`));
  return alias ? alias.hostPath + named.slice(alias.containerPath.length) : named;
}

/**
 * @param {Sandbox} sandbox
 * @param {string} workspace
 * @param {Mount[]} aliases
 * @returns {FsBridge}
 */
export function fileBridge(sandbox, workspace, aliases) {
  /** @param {Target} target */
  const absolute = ({ filePath, cwd = "." }) => path.resolve(workspace, cwd, filePath.replace(/^~(?=\/|$)/, homedir));
  /** @param {Target} target */
  const real = (target) => realPath(aliases, absolute(target));
  /** @type {(script: string, target: Target) => Promise<string>} */
  const run = async (script, target) =>
    (await sandbox.shell({ script, args: [real(target)], signal: target.signal })).stdout.toString();
  /** @param {Content} content */
  const bytes = ({ data, encoding }) => (typeof data === "string" ? Buffer.from(data, encoding) : data);

  return {
    pathMappings: [
      { hostRoot: workspace, containerRoot: workspace },
      ...aliases.map(({ hostPath, containerPath }) => ({ hostRoot: hostPath, containerRoot: containerPath })),
    ],

    // No `hostPath`: with one, OpenClaw could open the file itself, past the sandbox's guards.
    resolvePath(target) {
      const containerPath = absolute(target);
      const relative = path.relative(workspace, containerPath);
      return { containerPath, relativePath: `${relative}/`.startsWith("../") ? containerPath : relative };
    },

    async stat(target) {
      const [mode, size, seconds] = (await run(STAT, target)).split(" ");
      if (!mode) {
        return null;
      }
      const format = parseInt(mode, 16) & 0o170000;
      const type = format === 0o100000 ? "file" : format === 0o040000 ? "directory" : "other";
      return { type, size: Number(size), mtimeMs: Math.round(Number(seconds) * 1000) };
    },

    async readDirectory(target) {
      const entries = (await run(LIST, target)).split("\0").slice(0, -1);
      return entries.map((entry) => ({ name: entry.slice(1), isDirectory: entry.startsWith("d") }));
    },

    async readFile(target) {
      const { signal, maxBytes = MAX_OUTPUT_BYTES } = target;
      try {
        return await (await sandbox.ready()).read(real(target), { text: false, maxBytes, signal });
      } catch (error) {
        if (error instanceof TooLargeError) {
          throw new RangeError(`File exceeds ${maxBytes} bytes`, { cause: error });
        }
        // OpenClaw tells a missing file by this one code.
        throw error instanceof FileError && error.code === "ENOTDIR" ? Object.assign(error, { code: "ENOENT" }) : error;
      }
    },

    async writeFile(content) {
      await (
        await sandbox.ready()
      ).write(real(content), bytes(content), { parents: content.mkdir, signal: content.signal });
    },

    async createFileExclusive(content) {
      if (content.mkdir !== false) {
        await run('mkdir -p -- "$(dirname -- "$1")"', content);
      }
      const script = { script: CREATE, args: [real(content)], allowFailure: true };
      const result = await sandbox.shell({ ...script, stdin: bytes(content), signal: content.signal });
      if (result.code !== 0 && result.code !== EXISTS) {
        throw failure(result, `cannot create ${real(content)}`);
      }
      return result.code === 0 ? "created" : "exists";
    },

    async mkdirp(target) {
      await run('mkdir -p -- "$1"', target);
    },

    async remove(target) {
      await run(`rm ${target.recursive ? "-r" : "-d"} ${target.force === false ? "" : "-f"} -- "$1"`, target);
    },

    async rename({ from, to, cwd, signal }) {
      const args = [from, to].map((filePath) => real({ filePath, cwd }));
      await sandbox.shell({ script: 'mkdir -p -- "$(dirname -- "$2")" && mv -fT -- "$1" "$2"', args, signal });
    },
  };
}
