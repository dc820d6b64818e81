// The types of kuji's browser client: the module kuji.mjs, and the global `kuji` of kuji.js.

export type Arm = string | number;
export type Scalar = string | number | boolean | null;
export type Attributes = Record<string, Scalar | readonly number[]>;

/**
 * The server's status for a reward or a cancellation. "skipped" means that the default was shown, so nothing was
 * sent. "failed" means that the server refused the request, or that every retry failed.
 */
export type FeedbackStatus = "counted" | "late" | "duplicate" | "unknown" | "cancelled" | "refused" | "skipped" | "failed";

export interface ClientOptions {
  /** The client key. */
  key: string;
  /** The server's address. By default, the directory from which the client was loaded. */
  url?: string | URL;
  /** The visitor's id, or null for none. With either, nothing is stored. By default, a random id in localStorage. */
  unit?: string | number | null;
  /** The default timeout of `choose` and `rank`, in milliseconds. By default 1000. */
  timeout?: number;
}

export interface DecisionOptions {
  /** A value for each of the experiment's context fields, or a vector. */
  context?: Record<string, Scalar | readonly number[]> | readonly (number | null)[];
  /** The arms that may be chosen. */
  eligible?: readonly Arm[];
  /** The items to choose among: their ids, or each id's attributes. */
  candidates?: readonly Arm[] | Record<string, Attributes>;
  /** In milliseconds, retries included. */
  timeout?: number;
}

export interface RewardOptions {
  /** Required for an amount. By default 1, a click. */
  value?: number | boolean;
  /** The metric that has this value. By default, the objective. */
  metric?: string;
  /** A key such as an order's id. An amount counts once for each key. */
  event?: string | number;
}

export interface Decision<ArmType = Arm> {
  /** Null for the default. */
  readonly id: string | null;
  readonly arm: ArmType;
  readonly attributes: Attributes;
  readonly probability: number | null;
  /** Whether `arm` is the caller's default. It is not counted as shown, and takes no reward. */
  readonly isDefault: boolean;
  /** Why the default was used. */
  readonly error?: Error;
  /** Send a reward. It survives navigation, so there is no need to await it. It never rejects. */
  reward(options?: RewardOptions): Promise<FeedbackStatus>;
  /** Report that the arm was never shown. */
  cancel(): Promise<FeedbackStatus>;
}

export interface Client {
  readonly unit: string | number | null;
  /** Resolves within the timeout: to a decision, or after any failure to `default`. It never rejects. */
  choose(experiment: string, options: DecisionOptions & { default: Arm }): Promise<Decision>;
  choose(experiment: string, options?: DecisionOptions): Promise<Decision<Arm | null>>;
  /** Like `choose`, with a decision for each slot, the first slot first. `default` is empty by default. */
  rank(experiment: string, slotCount: number, options?: DecisionOptions & { default?: readonly Arm[] }): Promise<Decision[]>;
  /** Reward the decision `id`, or without it the visitor's latest decision, which may be from another page.
   * After `rank`, `arm` says which of the visitor's arms it is for. */
  reward(experiment: string, options?: RewardOptions & { id?: string | null; arm?: Arm }): Promise<FeedbackStatus>;
  /** Handle the page's `data-kuji` and `data-kuji-reward` elements, present and future. Call it once. */
  bindElements(): void;
}

/** Throws a TypeError if `key` is missing or is an admin key, or if the server's address is unknown. */
export function createClient(options: ClientOptions): Client;

declare global {
  /** Defined by kuji.js. It has the members of `Client` only if the script tag has `data-key`. */
  var kuji: Client & { createClient: typeof createClient };
}
