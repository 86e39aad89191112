// A stream's bytes, up to a limit.

export const MIB = 1 << 20;

/** A sandbox chooses how much it prints, so what is past the limit is only counted. */
export class Output {
  readonly #limit: number;
  /** One buffer, because a list of one-byte chunks would take a hundred times the limit. */
  #kept = Buffer.alloc(0);
  #length = 0;

  constructor(limit: number) {
    if (!(limit >= 0)) {
      throw new RangeError(`a limit on output must be a number of bytes, not ${limit}`);
    }
    this.#limit = Math.floor(limit);
  }

  get isCut(): boolean {
    return this.#length > this.#limit;
  }

  add(chunk: Buffer): void {
    const needed = Math.min(this.#length + chunk.length, this.#limit);
    if (needed > this.#kept.length) {
      this.#kept = Buffer.concat([this.#kept], Math.min(2 * needed, this.#limit));
    }
    chunk.copy(this.#kept, Math.min(this.#length, needed));
    this.#length += chunk.length;
  }

  /** What was kept, and a line that says so if that is not all. */
  bytes(): Buffer {
    const mark = this.isCut ? `\n[sandbox-run: ${this.#length - this.#limit} more bytes were cut]\n` : "";
    return Buffer.concat([this.#kept.subarray(0, this.#length), Buffer.from(mark)]);
  }
}
