// Handles sign-in and form submission, and polls the view that the URL's hash names.

import { createActions } from "./actions.js";
import { KEY_STORAGE_NAME, RequestError, describeError, sendRequest } from "./api.js";
import { addMetricRow, checkName, previewArms } from "./creation.js";
import { copyCode, fillClientKey } from "./snippets.js";
import { morphView, replaceView } from "./view.js";

const REFRESH_INTERVAL_MS = 3000;
const PENDING_REFRESH_INTERVAL_MS = 1000; // while the server computes a verdict
const REQUEST_TIMEOUT_MS = 20_000;
const TIMEOUT_REASON = "timeout";
const SIGN_IN_ERRORS = {
  401: "That key is not right. Check that you copied all of it.",
  403: "That is the client key, which can only decide and reward. The dashboard needs the admin key.",
};
const INPUT_HANDLERS = { "create-name": checkName, "create-arms": previewArms, "integration-clientKey": fillClientKey };

const viewContainer = document.getElementById("view");
const signInForm = document.getElementById("sign-in");
const signOutButton = document.getElementById("sign-out");
const errorBanner = document.getElementById("error-banner");
const keyField = document.getElementById("key");
const narrowQuery = matchMedia("(max-width: 40rem)");

let timerId; // of the request's timeout while one is in flight, and otherwise of the next refresh
let refreshController;
let currentView = null; // { name, etag }

// Returns NAME or NAME/TAB for an experiment, "~new" or "~plan" for a form, or "" for the overview.
function getViewName() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

function stopRefreshing() {
  clearTimeout(timerId);
  refreshController?.abort();
}

async function refreshView() {
  stopRefreshing();
  if (!sessionStorage.getItem(KEY_STORAGE_NAME) || document.hidden) return;
  const controller = new AbortController();
  refreshController = controller;
  timerId = setTimeout(() => controller.abort(TIMEOUT_REASON), REQUEST_TIMEOUT_MS);
  try {
    await loadView(getViewName(), controller.signal);
    errorBanner.textContent = "";
  } catch (error) {
    const isSuperseded = controller.signal.aborted && controller.signal.reason !== TIMEOUT_REASON;
    if (isSuperseded) return;
    if (error.status === 401 || error.status === 403) {
      return signOut("The key no longer works. It may have been replaced: sign in with the new one.");
    }
    const message = `${describeError(error)} ${currentView ? "What you see may be out of date. " : ""}Trying again…`;
    if (errorBanner.textContent !== message) errorBanner.textContent = message; // screen readers announce each write
  }
  clearTimeout(timerId);
  const isPending = viewContainer.querySelector("[data-pending]") && !errorBanner.textContent;
  timerId = setTimeout(refreshView, isPending ? PENDING_REFRESH_INTERVAL_MS : REFRESH_INTERVAL_MS);
}

async function loadView(name, signal) {
  const headers = currentView?.name === name && currentView.etag ? { "if-none-match": currentView.etag } : {};
  const [experiment, tab = ""] = name.split("/");
  const path = experiment ? `dashboard/${encodeURIComponent(experiment)}` : "dashboard";
  const response = await sendRequest(`${path}?${new URLSearchParams({ tab, narrow: narrowQuery.matches })}`, { headers, signal });
  if (response.status === 304) return;
  const html = await response.text();
  if (currentView?.name === name) morphView(viewContainer, html);
  else replaceView(viewContainer, html);
  document.title = `${viewContainer.querySelector("h1").textContent} · kuji`;
  currentView = { name, etag: response.headers.get("etag") };
}

function setFormMessage(form, text, { isError = false } = {}) {
  const message = form.querySelector(".message");
  message.textContent = text;
  message.classList.toggle("error", isError);
}

function showDashboard() {
  signInForm.hidden = true;
  signOutButton.hidden = false;
  refreshView();
}

async function signIn() {
  const key = keyField.value.trim();
  try {
    await sendRequest("dashboard/~new", { key, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  } catch (error) {
    throw error.status in SIGN_IN_ERRORS ? new RequestError(SIGN_IN_ERRORS[error.status]) : error;
  }
  sessionStorage.setItem(KEY_STORAGE_NAME, key);
  showDashboard();
}

function signOut(reason = "") {
  stopRefreshing();
  sessionStorage.removeItem(KEY_STORAGE_NAME);
  viewContainer.replaceChildren();
  currentView = null;
  document.title = "kuji";
  errorBanner.textContent = "";
  signInForm.hidden = false;
  signOutButton.hidden = true;
  setFormMessage(signInForm, reason, { isError: true });
  keyField.focus();
}

async function submitForm(event) {
  event.preventDefault();
  const form = event.target;
  // Buttons are never disabled, since that would remove the focus.
  if (form.hasAttribute("aria-busy") || event.submitter?.ariaDisabled === "true") return;
  const values = Object.fromEntries(new FormData(form));
  for (const otherForm of document.forms) setFormMessage(otherForm, "");
  form.setAttribute("aria-busy", "true");
  try {
    const actions = createActions(viewContainer.querySelector("[data-experiment]")?.dataset);
    const runAction = form === signInForm ? signIn : actions[form.dataset.action];
    setFormMessage(form, (await runAction(form, values)) ?? "");
    if (!("query" in form.dataset)) form.reset();
  } catch (error) {
    setFormMessage(form, describeError(error), { isError: true });
  }
  form.removeAttribute("aria-busy");
  if (form !== signInForm) refreshView();
}

function handleClick(event) {
  const button = event.target.closest("button");
  if (!button) return;
  // After the first click of a double click, a refresh may have put another button under the pointer.
  if (event.detail > 1) event.preventDefault();
  else if ("copy" in button.dataset) copyCode(button);
  else if ("addMetric" in button.dataset) addMetricRow();
}

document.addEventListener("submit", submitForm);
document.addEventListener("visibilitychange", refreshView);
addEventListener("hashchange", refreshView);
narrowQuery.addEventListener("change", refreshView);
viewContainer.addEventListener("click", handleClick);
viewContainer.addEventListener("input", ({ target }) => INPUT_HANDLERS[target.id]?.(target));
signOutButton.addEventListener("click", () => signOut());

if (sessionStorage.getItem(KEY_STORAGE_NAME)) showDashboard();
else signOut();
