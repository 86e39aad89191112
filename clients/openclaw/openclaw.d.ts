// The part of OpenClaw's plugin interface that is used here. Its package has no types for this entry point.
declare module "openclaw/plugin-sdk/sandbox" {
  export type WorkspaceAccess = "none" | "ro" | "rw";
  export type Mount = { hostPath: string; containerPath: string };

  export type Session = {
    sessionKey: string;
    scopeKey: string;
    workspaceDir: string;
    agentWorkspaceDir: string;
    skillsWorkspaceDir?: string;
    readOnlyResourceMounts?: Mount[];
    cfg: { workspaceAccess: WorkspaceAccess; prune: { idleHours: number } };
  };

  export type Target = { filePath: string; cwd?: string; signal?: AbortSignal };
  export type Content = Target & { data: Buffer | string; encoding?: BufferEncoding; mkdir?: boolean };

  export type FsBridge = {
    pathMappings: { hostRoot: string; containerRoot: string }[];
    resolvePath(target: Target): { relativePath: string; containerPath: string };
    stat(target: Target): Promise<{ type: "file" | "directory" | "other"; size: number; mtimeMs: number } | null>;
    readDirectory(target: Target): Promise<{ name: string; isDirectory: boolean }[]>;
    readFile(target: Target & { maxBytes?: number }): Promise<Buffer>;
    writeFile(content: Content): Promise<void>;
    createFileExclusive(content: Content): Promise<"created" | "exists">;
    mkdirp(target: Target): Promise<void>;
    remove(target: Target & { recursive?: boolean; force?: boolean }): Promise<void>;
    rename(move: { from: string; to: string; cwd?: string; signal?: AbortSignal }): Promise<void>;
  };

  export type Script = {
    script: string;
    args?: string[];
    stdin?: Buffer | string;
    allowFailure?: boolean;
    signal?: AbortSignal;
  };
  export type Result = { stdout: Buffer; stderr: Buffer; code: number };

  export type Handle = {
    id: string;
    runtimeId: string;
    runtimeLabel: string;
    workdir: string;
    env: Record<string, string>;
    configLabel: string;
    configLabelKind: string;
    capabilities: { readOnlyResourceMounts: boolean };
    workdirValidation: "backend";
    workdirRoots: string[];
    validateWorkdir(workdir: string): Promise<string | null>;
    buildExecSpec(call: { command: string; workdir?: string; env: Record<string, string> }): Promise<{
      argv: string[];
      env: NodeJS.ProcessEnv;
      cwd: string;
      stdinMode: "pipe-open" | "pipe-closed";
    }>;
    runShellCommand(script: Script): Promise<Result>;
    createFsBridge(): FsBridge;
  };

  type Entry = { entry: { containerName: string; image: string } };
  export type Backend = {
    factory(session: Session): Promise<Handle>;
    resolveWorkdir(session: Session): string;
    capabilities: { readOnlyResourceMounts: boolean };
    manager: {
      describeRuntime(runtime: Entry): Promise<{ running: boolean; configLabelMatch: boolean }>;
      removeRuntime(runtime: Entry): Promise<void>;
    };
  };

  export type Logger = { info(message: string): void; warn(message: string): void };
  export type AgentEvent = { stream: string; runId: string; sessionKey?: string; data: { phase?: unknown } };
  export type PluginApi = {
    registrationMode: string;
    pluginConfig?: { command?: string; args?: string[] };
    logger: Logger;
    on(hook: "subagent_ended", handler: (event: { targetSessionKey: string; runId?: string }) => Promise<void>): void;
    on(
      hook: "before_prompt_build",
      handler: (event: unknown, context: { sessionKey?: string }) => { appendSystemContext: string } | undefined,
    ): void;
    on(hook: "gateway_stop", handler: (event: { reason?: string }) => Promise<void>): void;
    runtime: { events: { onAgentEvent(listener: (event: AgentEvent) => void): () => void } };
    lifecycle: {
      registerRuntimeLifecycle(lifecycle: {
        id: string;
        cleanup(context: { reason: string; sessionKey?: string; runId?: string }): void;
      }): void;
    };
  };

  export function registerSandboxBackend(id: string, backend: Backend): () => void;
  export function resolveReadOnlyWorkspaceSkillMounts(
    session: Session & { workdir: string; workspaceAccess: WorkspaceAccess },
  ): Mount[];
}
