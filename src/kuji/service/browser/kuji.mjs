// kuji's browser client. kuji.d.ts documents the API.

const SCRIPT_URL = import.meta.url;
const DEFAULT_TIMEOUT_MS = 1000;
const DECISION_RETRY_DELAYS_MS = [100, 200];
const FEEDBACK_RETRY_DELAYS_MS = [1000, 2000, 5000, 15_000, 60_000];
const FEEDBACK_TIMEOUT_MS = 10_000;
const MAX_SIMPLE_BODY_BYTES = 65_536; // the server's limit for a body that holds the key
const MAX_OUTBOX_LENGTH = 200;
const MAX_OUTBOX_AGE_MS = 86_400_000;
const VISITOR_STORAGE_NAME = "kuji:visitor";
const ANIMATION_NAME = "kuji"; // of the page's CSS animation, which hides an element until its timeout

// `crypto.randomUUID` is missing on pages without TLS.
function generateId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

// Returns undefined if the browser blocks the storage, or it is full.
function accessStorage(operation) {
  try {
    return operation(localStorage);
  } catch {
    return undefined;
  }
}

function loadVisitorId() {
  const id = accessStorage((storage) => storage.getItem(VISITOR_STORAGE_NAME)) || generateId();
  accessStorage((storage) => storage.setItem(VISITOR_STORAGE_NAME, id));
  return id;
}

function logWarning(experiment, error) {
  console.warn(`kuji: ${experiment}: ${error.message}`);
}

// An error is final if the server refused the request, so that nothing was stored and a retry cannot succeed.
function isFinalError(error) {
  return error.status < 500 && error.status !== 408 && error.status !== 429;
}

// The key is in a text/plain body where possible, since a header would cost a CORS preflight.
async function postJson({ baseUrl, key }, experiment, route, body, requestKey, options) {
  const request = { body: JSON.stringify({ key, idempotency_key: requestKey, ...body }) };
  if (new Blob([request.body]).size > MAX_SIMPLE_BODY_BYTES) {
    request.body = JSON.stringify(body);
    request.headers = { authorization: `Bearer ${key}`, "idempotency-key": requestKey };
  }
  const url = `${baseUrl}v1/experiments/${encodeURIComponent(experiment)}/${route}`;
  const response = await fetch(url, { method: "POST", ...request, ...options });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw Object.assign(new Error(error ?? `status ${response.status}`), { status: response.status });
}

// Delivers rewards and cancellations at least once. Each has a request key, so it counts at most once.
function createOutbox(server, isPersistent) {
  const prefix = `kuji:outbox:${server.baseUrl}:`; // a storage item for each message, so that tabs cannot conflict
  const cancellationAttempts = new Map(); // by experiment: a promise that settles with those in flight
  const useStorage = isPersistent ? accessStorage : () => undefined;
  const listStoredNames = () => useStorage((storage) => Object.keys(storage).filter((name) => name.startsWith(prefix))) ?? [];

  async function deliverMessage(message, isResumed) {
    const { experiment, route, body, requestKey, time } = message;
    for (let attemptIndex = 0; ; attemptIndex++) {
      const isDelayedReward = route === "rewards" && (isResumed || attemptIndex > 0);
      const age = isDelayedReward ? Math.max(Date.now() - time, 0) / 1000 : undefined;
      const options = { keepalive: true, signal: AbortSignal.timeout(FEEDBACK_TIMEOUT_MS) };
      const attempt = postJson(server, experiment, route, { ...body, age }, requestKey, options);
      if (route === "cancellations") {
        cancellationAttempts.set(experiment, Promise.allSettled([cancellationAttempts.get(experiment), attempt]));
      }
      const { status, error } = await attempt.catch((error) => ({ status: "failed", error }));
      const isSettled = !error || isFinalError(error);
      if (isSettled) useStorage((storage) => storage.removeItem(prefix + requestKey));
      if (isSettled || attemptIndex === FEEDBACK_RETRY_DELAYS_MS.length) {
        if (error) logWarning(experiment, error);
        if (status === "refused") logWarning(experiment, new Error("the decision's total would exceed --max-amount"));
        return status;
      }
      await sleep(FEEDBACK_RETRY_DELAYS_MS[attemptIndex] * (0.5 + Math.random()));
    }
  }

  for (const name of listStoredNames()) {
    const message = useStorage((storage) => JSON.parse(storage.getItem(name)));
    if (Date.now() - message?.time < MAX_OUTBOX_AGE_MS) deliverMessage(message, true);
    else useStorage((storage) => storage.removeItem(name));
  }

  return {
    sendMessage(experiment, route, body) {
      const message = { experiment, route, body, requestKey: generateId(), time: Date.now() };
      if (listStoredNames().length < MAX_OUTBOX_LENGTH) {
        useStorage((storage) => storage.setItem(prefix + message.requestKey, JSON.stringify(message)));
      }
      return deliverMessage(message, false);
    },
    waitForCancellations: (experiment) => cancellationAttempts.get(experiment),
  };
}

function createClient({ key, url = SCRIPT_URL && new URL(".", SCRIPT_URL).href, unit, timeout = DEFAULT_TIMEOUT_MS } = {}) {
  if (!key || typeof key !== "string") throw new TypeError("kuji: key must be the client key");
  if (key.startsWith("kuji_admin_")) throw new TypeError("kuji: key is the admin key, which must never be in a page: rotate it");
  if (!url) throw new TypeError("kuji: url must be the server's address");
  const server = { baseUrl: new URL(String(url).replace(/\/?$/, "/"), location.href).href, key };
  const outbox = createOutbox(server, unit === undefined);
  const clientUnit = unit === undefined ? loadVisitorId() : unit;
  const defaultedExperiments = new Set(); // those for which this page shows its default

  // Resolves to the response, or rejects within `timeoutMs`. A request that may have been stored is then cancelled.
  function requestDecisions(experiment, route, body, timeoutMs) {
    const requestKey = generateId();
    const controller = new AbortController();
    const { signal } = controller;
    let mayBeStored = false;

    async function postWithRetry() {
      await outbox.waitForCancellations(experiment); // a sticky unit must not get a decision that is being cancelled
      for (let attemptIndex = 0; !signal.aborted; attemptIndex++) {
        mayBeStored = true;
        try {
          return await postJson(server, experiment, route, body, requestKey, { signal });
        } catch (error) {
          if (isFinalError(error) && attemptIndex === 0) mayBeStored = false;
          if (isFinalError(error) || attemptIndex === DECISION_RETRY_DELAYS_MS.length) throw error;
        }
        await sleep(DECISION_RETRY_DELAYS_MS[attemptIndex]);
      }
    }

    return new Promise((resolve, reject) => {
      const timerId = setTimeout(() => settleRequest(new Error(`no decision within ${Math.round(timeoutMs)} ms`)), timeoutMs);
      function settleRequest(error, response) {
        if (signal.aborted) return;
        controller.abort();
        clearTimeout(timerId);
        if (error && mayBeStored) outbox.sendMessage(experiment, "cancellations", { request: requestKey });
        if (error) reject(error);
        else resolve(response);
      }
      addEventListener("pagehide", () => settleRequest(new Error("the page was closed")), { signal });
      postWithRetry().then((response) => settleRequest(null, response), settleRequest);
    });
  }

  function sendReward(experiment, target, { value, metric, event } = {}) {
    return outbox.sendMessage(experiment, "rewards", { ...target, value, metric, event });
  }

  async function getDecisions(experiment, route, extraFields, defaultArms, options) {
    const { context, eligible, candidates, timeout: timeoutMs = timeout } = options;
    const body = { unit: clientUnit, context, eligible, candidates, ...extraFields };
    // A page that the browser renders in advance may never be shown.
    if (document.prerendering) await new Promise((resolve) => document.addEventListener("prerenderingchange", resolve));
    try {
      const response = await requestDecisions(experiment, route, body, Number(timeoutMs));
      defaultedExperiments.delete(experiment);
      return [response].flat().map((decision) => ({
        ...decision,
        isDefault: false,
        reward: (rewardOptions) => sendReward(experiment, { id: decision.id }, rewardOptions),
        cancel: () => outbox.sendMessage(experiment, "cancellations", { id: decision.id }),
      }));
    } catch (error) {
      logWarning(experiment, error);
      defaultedExperiments.add(experiment);
      const skipFeedback = async () => "skipped";
      const fields = { id: null, attributes: {}, probability: null, isDefault: true, error };
      return defaultArms.map((arm) => ({ ...fields, arm, reward: skipFeedback, cancel: skipFeedback }));
    }
  }

  const client = {
    unit: clientUnit,
    async choose(experiment, options = {}) {
      const [decision] = await getDecisions(experiment, "decisions", {}, [options.default ?? null], options);
      return decision;
    },
    rank(experiment, slotCount, options = {}) {
      return getDecisions(experiment, "rankings", { slot_count: slotCount }, (options.default ?? []).slice(0, slotCount), options);
    },
    async reward(experiment, options = {}) {
      if (options.id) return sendReward(experiment, { id: options.id }, options);
      if (options.id === null || defaultedExperiments.has(experiment)) return "skipped";
      return sendReward(experiment, { unit: clientUnit, arm: options.arm }, options);
    },
    bindElements: () => bindElements(client, Number(timeout)),
  };
  return client;
}

// Returns how long the page's animation still hides `element`, or undefined if it has no such animation.
function getRemainingHiddenMs(element) {
  if (!getComputedStyle(element).animationName.split(", ").includes(ANIMATION_NAME)) return undefined;
  const animation = element.getAnimations().find((each) => each.animationName === ANIMATION_NAME);
  if (!animation) return 0; // it has finished, or the element is not displayed
  const elapsedMs = animation.startTime === null ? 0 : performance.now() - animation.startTime;
  return animation.effect.getComputedTiming().endTime - elapsedMs;
}

// While the document is loading, the parser may still append text to an element that nothing follows.
function isParsed(element) {
  for (let node = element; node; node = node.parentNode) if (node.nextSibling) return true;
  return document.readyState !== "loading";
}

function bindElements(client, defaultTimeoutMs) {
  const decisions = new Map(); // by experiment: a promise of the decision, or of null if none was requested
  const shownIds = new Map(); // by experiment: the id of the decision on screen, or null for the default
  const boundElements = new WeakSet();

  async function requestDecision(element) {
    const timeout = getRemainingHiddenMs(element) ?? defaultTimeoutMs;
    if (timeout <= 0) return null; // the default is visible already, and replacing it would flicker
    const { kuji: experiment, kujiContext } = element.dataset;
    return client.choose(experiment, { timeout, context: kujiContext && JSON.parse(kujiContext) });
  }

  async function fillElement(element) {
    const { kuji: experiment, kujiText: attributeName } = element.dataset;
    if (!decisions.has(experiment)) {
      shownIds.set(experiment, null);
      decisions.set(experiment, requestDecision(element).catch((error) => logWarning(experiment, error)));
    }
    const decision = await decisions.get(experiment);
    const text = attributeName ? decision?.attributes[attributeName] : decision?.arm;
    if (text !== undefined && text !== null) {
      element.textContent = text;
      shownIds.set(experiment, decision.id);
    } else if (decision?.id) {
      logWarning(experiment, new Error(`arm ${decision.arm} has no attribute ${attributeName}`));
      decision.cancel();
    }
    element.dataset.kujiArm = shownIds.get(experiment) ? decision.arm : "";
  }

  function fillNewElements() {
    for (const element of document.querySelectorAll("[data-kuji]")) {
      if (boundElements.has(element) || !isParsed(element)) continue;
      boundElements.add(element);
      fillElement(element);
    }
  }

  function rewardClick({ target, button }) {
    const element = button <= 1 && target.closest?.("[data-kuji-reward]"); // the left or the middle button
    if (!element) return;
    const { kujiReward: experiment, kujiMetric: metric } = element.dataset;
    client.reward(experiment, { id: shownIds.get(experiment), metric });
  }

  new MutationObserver(fillNewElements).observe(document, { childList: true, subtree: true });
  document.addEventListener("DOMContentLoaded", fillNewElements);
  for (const type of ["click", "auxclick"]) addEventListener(type, rewardClick, { capture: true });
  fillNewElements();
}

export { createClient };
