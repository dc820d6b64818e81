// Converts the text of form fields to the values that the API takes.

// Its message is a sentence for the user.
export class InputError extends Error {}

export function splitItems(text, separator = /[,、]/) {
  return text.split(separator).map((item) => item.trim()).filter(Boolean);
}

// With several lines, commas belong to the names.
export function splitArmNames(text) {
  const lines = splitItems(text, "\n");
  return lines.length === 1 ? splitItems(lines[0]) : lines;
}

// An empty or absent field gives undefined, which JSON omits.
export function parseNumber(text) {
  return text ? Number(text) : undefined;
}

export function parsePercent(text) {
  return text ? Number((text / 100).toPrecision(15)) : undefined;
}

export function parseVector(text) {
  const vector = splitItems(text, /[,[\]]/).map(Number);
  if (!vector.every(Number.isFinite)) throw new InputError("A vector must be numbers, with commas between.");
  return vector;
}

export function parseJson(text, label) {
  try {
    return text.trim() ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new InputError(`${label} is not valid JSON: ${error.message}.`);
  }
}

// Parses lines of NAME = VALUE. A value is JSON if it is valid as such, and otherwise text.
export function parseAssignments(text = "", { isNameArbitrary = false } = {}) {
  const entries = splitItems(text, "\n").map((line) => {
    const index = isNameArbitrary ? line.lastIndexOf("=") : line.indexOf("=");
    if (index < 1) throw new InputError(`Write “${line}” as NAME = VALUE.`);
    const [name, value] = [line.slice(0, index).trim(), line.slice(index + 1).trim()];
    try {
      return [name, JSON.parse(value)];
    } catch {
      return [name, value];
    }
  });
  return entries.length ? Object.fromEntries(entries) : undefined;
}

export function formatPolicy({ policy, policySettings }) {
  return policySettings.trim() ? `${policy}:${policySettings.trim()}` : policy;
}

export function parseBound(text, metricType) {
  return (metricType === "binary" ? parsePercent(text) : parseNumber(text)) ?? null;
}

// Returns a query string without the empty values. An array repeats its name.
export function formatQuery(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  return new URLSearchParams(pairs.filter(([, value]) => value !== "" && value !== undefined));
}
