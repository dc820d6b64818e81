// Authenticated requests to the server.
// The key is sent in a header and never in a cookie, so no other site can use it.

import { InputError, formatQuery } from "./fields.js";

export const KEY_STORAGE_NAME = "kuji-admin-key";
const UNREACHABLE_MESSAGE = "The server is not answering.";
const MAX_BODY_BYTES = 4 * 2 ** 20;

// Its message is a sentence for the user.
export class RequestError extends Error {
  constructor(message, status) {
    const startsWithName = /^\S*[._]\S/.test(message); // such as a file's, whose case must stay
    super((startsWithName ? message : message[0].toUpperCase() + message.slice(1)) + (/[.?]$/.test(message) ? "" : "."));
    this.status = status;
  }
}

export function describeError(error) {
  return error instanceof RequestError || error instanceof InputError ? error.message : UNREACHABLE_MESSAGE;
}

// Like `fetch`, but it sends the key, and throws a RequestError for a status of 400 or above.
export async function sendRequest(path, { key = sessionStorage.getItem(KEY_STORAGE_NAME), headers, ...options } = {}) {
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key)); // header values are byte strings
  const response = await fetch(path, { ...options, headers: { ...headers, authorization: `Bearer ${keyBytes}` } });
  if (response.status < 400) return response;
  const body = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw new RequestError(body.error || UNREACHABLE_MESSAGE, response.status);
}

// Posts `file` with the query `parameters`. A file above the server's limit is compressed first.
export async function sendFile(path, file, parameters = {}) {
  const compressFile = () => new Response(file.stream().pipeThrough(new CompressionStream("gzip"))).blob();
  const body = file.size > MAX_BODY_BYTES ? await compressFile() : file;
  if (!file.size) throw new InputError(`${file.name} is empty.`);
  if (body.size > MAX_BODY_BYTES) throw new InputError(`${file.name} is over 4 MiB even when compressed: use the command line.`);
  const query = formatQuery({ ...parameters, filename: file.name });
  return sendRequest(`${path}?${query}`, { method: "POST", body, headers: { "content-type": "application/octet-stream" } });
}

export function sendJson(method, path, body) {
  return sendRequest(path, { method, body: JSON.stringify(body), headers: { "content-type": "application/json" } });
}
