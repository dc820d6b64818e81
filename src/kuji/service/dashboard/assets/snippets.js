// The integration code: filling in the client key, and copying.

import { KEY_STORAGE_NAME } from "./api.js";

const KEY_PLACEHOLDER = "YOUR_CLIENT_KEY";
const CONFIRMATION_MS = 2000;

export function fillClientKey(field) {
  const key = field.value.trim();
  const isAdminKey = key.startsWith("kuji_admin_") || key === sessionStorage.getItem(KEY_STORAGE_NAME);
  document.getElementById("client-key-error").textContent = isAdminKey ? "That is the admin key. Never put it in a page." : "";
  for (const element of document.querySelectorAll("[data-client-key]")) {
    element.textContent = key && !isAdminKey ? key : KEY_PLACEHOLDER;
  }
}

// A page without TLS has no clipboard API, so the code is selected instead.
export async function copyCode(button) {
  const [code, label] = [button.previousElementSibling, button.firstElementChild];
  try {
    await navigator.clipboard.writeText(code.textContent);
    label.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code);
    label.textContent = "Selected";
  }
  setTimeout(() => (label.textContent = "Copy"), CONFIRMATION_MS);
}
