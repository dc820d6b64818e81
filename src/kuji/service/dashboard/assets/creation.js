// The form for a new experiment.

import { sendFile, sendJson } from "./api.js";
import {
  InputError, formatPolicy, parseAssignments, parseBound, parseJson, parseNumber, parsePercent, splitArmNames, splitItems,
} from "./fields.js";

const MAX_PREVIEWED_ARMS = 10;

// Returns "" for a name that the server accepts.
function describeNameError(name) {
  const invalidCharacter = name.match(/[^\p{L}\p{N}_. -]/u)?.[0];
  if (invalidCharacter) return `A name cannot contain “${invalidCharacter}”.`;
  return /^[.-]|[.-]$/.test(name) ? "A name cannot start or end with - or a full stop." : "";
}

export function checkName(field) {
  const message = describeNameError(field.value.trim());
  field.setCustomValidity(message);
  field.ariaInvalid = String(Boolean(message));
  document.getElementById("name-error").textContent = message;
}

export function previewArms(field) {
  const names = splitArmNames(field.value);
  const list = names.slice(0, MAX_PREVIEWED_ARMS).map((name) => `“${name}”`).join(", ");
  const count = `${names.length} ${names.length === 1 ? "arm" : "arms"}`;
  const preview = `${count}: ${list}${names.length > MAX_PREVIEWED_ARMS ? ", …" : ""}`;
  document.getElementById("arms-preview").textContent = names.length ? preview : "";
}

export function addMetricRow() {
  const row = document.getElementById("metric-row").content.firstElementChild.cloneNode(true);
  document.getElementById("metric-rows").append(row);
  row.querySelector("input").focus();
}

function readMetrics(form) {
  const rows = Array.from(form.querySelectorAll("#metric-rows fieldset"), (row) => row.elements);
  const entries = rows.filter(({ metricName }) => metricName.value.trim()).map(({ metricName, metricType, metricGoal, metricBound }) => [
    metricName.value.trim(),
    { type: metricType.value, minimize: metricGoal.value === "lower", guardrail: parseBound(metricBound.value, metricType.value) },
  ]);
  return buildUniqueObject(entries, "metric");
}

function buildUniqueObject(entries, noun) {
  const repeatedEntry = entries.find(([name], index) => entries.findIndex(([other]) => other === name) < index);
  if (repeatedEntry) throw new InputError(`The ${noun} “${repeatedEntry[0]}” is listed twice.`);
  return Object.fromEntries(entries);
}

// Returns each field's name with its kind, or its vector's length.
function listFields(categories, numbers, vectors) {
  return [
    ...splitItems(categories).map((name) => [name, "category"]),
    ...splitItems(numbers).map((name) => [name, "number"]),
    ...Object.entries(parseAssignments(splitItems(vectors).join("\n")) ?? {}),
  ];
}

function readAttributeSchema({ attributeCategories, attributeNumbers, attributeVectors }) {
  return buildUniqueObject(listFields(attributeCategories, attributeNumbers, attributeVectors), "attribute");
}

function readContext({ categories, numbers, vectors, vectorLength }) {
  const entries = listFields(categories, numbers, vectors);
  if (vectorLength && entries.length) throw new InputError("Give context fields or a vector's length, not both.");
  return parseNumber(vectorLength) ?? buildUniqueObject(entries, "context field");
}

function readArms({ arms, armAttributes }) {
  const names = splitArmNames(arms);
  const attributesByName = parseJson(armAttributes, "Attributes");
  if (!attributesByName || !names.length) return attributesByName ?? names;
  const unknownName = Object.keys(attributesByName).find((name) => !names.includes(name));
  if (unknownName !== undefined) throw new InputError(`“${unknownName}” has attributes, but is not one of the arms.`);
  return { ...buildUniqueObject(names.map((name) => [name, null]), "arm"), ...attributesByName };
}

export async function createExperiment(form, values) {
  const [sticky, terms, share] = [values.sticky.trim(), splitItems(values.terms), parsePercent(values.holdoutPercent)];
  if (values.holdoutArm.trim() && !share) throw new InputError("The holdout has an arm, so it needs a share too.");
  const response = await sendJson("POST", "v1/experiments", {
    name: values.name.trim(),
    ...("hasCandidates" in values ? { attributes: readAttributeSchema(values) } : { arms: readArms(values) }),
    window: `${values.window} ${values.unit}`,
    reward: values.reward,
    minimize: "minimize" in values,
    context: readContext(values),
    metrics: readMetrics(form),
    holdout: share ? { share, arm: values.holdoutArm.trim() || null } : undefined,
    caps: parseAssignments(values.caps, { isNameArbitrary: true }),
    policy: formatPolicy(values),
    sticky: { always: true, never: false }[sticky.toLowerCase()] ?? sticky,
    terms: terms.length ? terms : undefined,
    seed: parseNumber(values.seed),
    history: values.history.name ? await (await sendFile("dashboard/~rows", values.history)).json() : undefined,
    history_columns: parseAssignments(values.historyColumns),
  });
  location.hash = encodeURIComponent((await response.json()).name);
}
