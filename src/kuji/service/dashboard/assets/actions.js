// The API call for each form's `data-action`.
// An action takes the form and its values, and may return a success message.

import { sendFile, sendJson } from "./api.js";
import { createExperiment } from "./creation.js";
import {
  InputError, formatPolicy, formatQuery, parseAssignments, parseBound, parseJson, parseNumber, parsePercent, parseVector, splitItems,
} from "./fields.js";

const OBJECT_URL_LIFETIME_MS = 60_000;
const BYTE_ORDER_MARK = "\uFEFF";
const FEEDBACK_MESSAGES = {
  counted: "Counted.",
  late: "Counted as late: the model learns it, and the verdict leaves it out.",
  cancelled: "Cancelled.",
  duplicate: "That was recorded before, so nothing changed.",
};

// A plain link cannot send the key.
function saveFile(name, parts) {
  const href = URL.createObjectURL(new Blob(parts));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}

// Shows the HTML that `sendQuery` responds with below `form`. The server has escaped it.
async function showQueryResult(form, sendQuery) {
  const output = document.getElementById(`${form.id}-output`);
  output.replaceChildren();
  output.innerHTML = await (await sendQuery()).text();
  output.scrollIntoView({ block: "nearest" });
  return "The result is below.";
}

function planTraffic(form, { baseline, lift, power, alpha, final, minimize, ...counts }) {
  return showQueryResult(form, () => sendJson("POST", "dashboard/~plan", {
    ...Object.fromEntries(Object.entries(counts).map(([name, text]) => [name, parseNumber(text)])),
    baseline: counts.standard_deviation ? parseNumber(baseline) : parsePercent(baseline),
    lift: parsePercent(lift),
    power: parsePercent(power),
    alpha: parsePercent(alpha),
    final: Boolean(final),
    minimize: Boolean(minimize),
  }));
}

function readContextValue({ dataset, type, value }) {
  if (!value.trim()) return null;
  if ("vector" in dataset) return parseVector(value);
  return type === "number" ? Number(value) : value.trim();
}

function describeImport(summary) {
  if (summary.repeated) return `These are the rows of import ${summary.import}, so nothing changed.`;
  const labels = {
    counted: "counted", cancelled: "cancelled", late: "late", zeros: "without a reward", duplicate: "duplicate", unknown: "unknown",
  };
  const counts = Object.entries(labels).filter(([name]) => summary[name]).map(([name, label]) => `${summary[name]} ${label}`);
  const columns = Object.entries({ Keys: summary.key_column, rewards: summary.reward_column, times: summary.time_column });
  const reading = columns.filter(([, column]) => column).map(([role, column]) => `${role} from “${column}”`);
  return [
    `Rows read: ${summary.rows}${counts.length ? ` (${counts.join(", ")})` : ""}.`,
    `${[...reading, ...summary.notes].join("; ")}.`,
    summary.early ? `Dated before the decision, and not counted: ${summary.early}.` : "",
    summary.first_unknown_keys.length ? `Not in the log: ${summary.first_unknown_keys.join(", ")}.` : "",
  ].filter(Boolean).join(" ");
}

// `displayed` is the dataset of the experiment's heading on screen. The URL may already name another experiment.
export function createActions({ experiment: name = "", integerArms } = {}) {
  const path = `v1/experiments/${encodeURIComponent(name)}`;
  const viewPath = `dashboard/${encodeURIComponent(name)}`;

  // An experiment's arms are all strings or all integers, which may exceed the precision of a Number.
  function parseArmName(text) {
    const isInteger = integerArms !== undefined && /^(0|-?[1-9]\d*)$/.test(text);
    return isInteger ? (JSON.rawJSON?.(text) ?? Number(text)) : text;
  }

  return {
    createExperiment,
    planTraffic,
    async pauseExperiment() {
      await sendJson("PUT", `${path}/state`, { state: "paused" });
    },
    async resumeExperiment() {
      await sendJson("PUT", `${path}/state`, { state: "running" });
    },

    // Arms
    async addArm(_form, { arm, attributes, cap }) {
      const body = { name: parseArmName(arm.trim()), attributes: parseAssignments(attributes), cap: parseNumber(cap) };
      await sendJson("POST", `${path}/arms`, body);
      return `Added ${arm}.`;
    },
    async setCap(_form, { arm, cap }) {
      await sendJson("PUT", `${path}/caps`, { arm: parseArmName(arm), cap: parseNumber(cap) ?? null });
      return cap ? `${arm} is capped at ${cap}.` : `${arm} has no cap.`;
    },
    async retireArm(_form, { arm }) {
      await sendJson("DELETE", `${path}/arms?${formatQuery({ arm })}`);
      return `Retired ${arm}.`;
    },
    async restoreArm(_form, { arm }) {
      await sendJson("POST", `${path}/arms`, { name: parseArmName(arm) });
      return `Brought back ${arm}.`;
    },
    async resumeArm(_form, { arm }) {
      await sendJson("DELETE", `${path}/stops?${formatQuery({ arm })}`);
      return `${arm} is no longer stopped.`;
    },
    async updateArm(_form, { arm, attributes }) {
      await sendJson("PATCH", `${path}/arms`, { arm: parseArmName(arm), attributes: parseAssignments(attributes) });
      return `Corrected ${arm}.`;
    },
    async finishExperiment(_form, { arm }) {
      await sendJson("PUT", `${path}/state`, { state: "finished", arm: parseArmName(arm) });
      return `Everyone now gets ${arm}.`;
    },

    // Targeting
    learnTargeting(form, { fields, max_depth }) {
      const query = formatQuery({ context: splitItems(fields), max_depth });
      return showQueryResult(form, () => sendJson("GET", `${viewPath}/targeting?${query}`));
    },
    queryModel(form, { vector, eligible = "", candidates = "" }) {
      const entries = Array.from(form.querySelectorAll("[data-context-field]"), (field) => [field.dataset.contextField, readContextValue(field)]);
      const arms = splitItems(eligible, "\n").map(parseArmName);
      return showQueryResult(form, () => sendJson("POST", `${viewPath}/shares`, {
        context: vector ? parseVector(vector) : Object.fromEntries(entries),
        eligible: arms.length ? arms : null,
        candidates: parseJson(candidates, "The list of candidates"),
      }));
    },

    // Data
    async importFile(_form, { file, where, ...options }) {
      const response = await sendFile(`${path}/imports`, file, { ...options, where: splitItems(where, "\n") });
      return describeImport(await response.json());
    },
    async undoImport({ dataset }) {
      await sendJson("DELETE", `${path}/imports/${dataset.importId}`);
    },
    async sendFeedback(_form, { route, keyName, key, arm, value, metric }) {
      const body = { [keyName]: key.trim(), arm: arm.trim() || undefined, ...(route === "rewards" && { value: parseNumber(value), metric: metric || undefined }) };
      const { status } = await (await sendJson("POST", `${path}/${route}`, body)).json();
      if (status in FEEDBACK_MESSAGES) return FEEDBACK_MESSAGES[status];
      throw new InputError("There is no such decision, or it was cancelled or erased.");
    },
    async eraseUnits(_form, { units }) {
      const response = await sendJson("POST", `${path}/erasures`, { units: splitItems(units, "\n") });
      return `Decisions erased: ${(await response.json()).decisions}.`;
    },
    async downloadReport(_form, { format, alpha, ...options }) {
      const query = formatQuery({ ...options, alpha: parsePercent(alpha) });
      const response = await sendJson("GET", `${format === "html" ? viewPath : path}/report?${query}`);
      saveFile(`${name}.${format}`, [await response.blob()]);
    },
    async downloadLog(_form, { raw }) {
      const log = await (await sendJson("GET", `${path}/export?${formatQuery({ raw })}`)).blob();
      const [firstByte] = new Uint8Array(await log.slice(0, 1).arrayBuffer());
      const needsMark = raw === "false" && firstByte < 0x80; // the server judges by the first rows alone
      saveFile(`${name}.csv`, needsMark ? [BYTE_ORDER_MARK, log] : [log]);
    },

    // Settings
    async setPolicy(_form, values) {
      await sendJson("PATCH", path, { policy: formatPolicy(values) });
      return `The policy is now ${formatPolicy(values)}.`;
    },
    async setHoldout(_form, { holdoutPercent, holdoutArm }) {
      const share = parsePercent(holdoutPercent);
      const arm = holdoutArm === "" ? null : holdoutArm && parseArmName(holdoutArm);
      await sendJson("PATCH", path, { holdout: share ? { share, arm } : null });
      return share ? `The holdout is now ${holdoutPercent}% of new units.` : "There is no holdout now.";
    },
    async setGuardrail({ dataset }, { bound }) {
      await sendJson("PATCH", path, { guardrails: { [dataset.metric]: parseBound(bound, dataset.type) } });
      return bound ? "The guardrail is set." : "The guardrail is removed.";
    },
    async rebuildModel() {
      await sendJson("POST", `${path}/rebuild`);
      return "Rebuilt.";
    },
    async deleteExperiment(_form, values) {
      if (values.name.trim() !== name) throw new InputError(`Type “${name}” exactly. Nothing was deleted.`);
      await sendJson("DELETE", path);
      location.hash = "";
    },
  };
}
