// Puts the server's HTML into the page. A refresh preserves focus, scroll positions and form state.

import { Idiomorph } from "./idiomorph.js";

// The focus moves to the heading, or stays in the tabs if one of them was activated.
export function replaceView(container, html) {
  const isFocusInTabs = document.activeElement.matches("#tabs a");
  container.replaceChildren(...parseView(html));
  ((isFocusInTabs && container.querySelector("[aria-current]")) || container.querySelector("h1")).focus();
  scrollTo(0, 0);
}

export function morphView(container, html) {
  const field = document.activeElement;
  const { top } = field.getBoundingClientRect();
  const selections = Array.from(container.querySelectorAll("select"), (select) => [select, select.value]);

  Idiomorph.morph(container, parseView(html), {
    morphStyle: "innerHTML",
    callbacks: { beforeNodeMorphed: shouldMorphNode, beforeAttributeUpdated: shouldUpdateAttribute },
  });

  // Options are morphed by position, so the selected one may now have another value.
  for (const [select, value] of selections) {
    if (select.value === value) continue;
    select.selectedIndex = Math.max([...select.options].findIndex((option) => option.value === value), 0);
  }
  // Content that is inserted above the focused field must not move it in the viewport.
  const isEditing = container.contains(field) && field.matches("input, select, textarea");
  if (isEditing && top >= 0 && top < innerHeight) scrollBy(0, field.getBoundingClientRect().top - top);
}

// Returns the top-level elements without the whitespace between them. Idiomorph would match those text nodes
// by position, and so detach and reattach every element after an inserted one.
function parseView(html) {
  const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
  const baseUrl = new URL(".", location).href.slice(0, -1);
  for (const element of content.querySelectorAll("[data-base-url]")) element.textContent = baseUrl;
  return [...content.children];
}

function shouldMorphNode(current, target) {
  const isPreserved = [current, target].every((node) => node.hasAttribute?.("data-preserve"));
  return !isPreserved && !current.isEqualNode(target);
}

// Rejects updates of state that belongs to the user or the script, and not to the server.
function shouldUpdateAttribute(name, element) {
  if (name === "value") return !element.matches("input, textarea");
  return !["open", "selected", "checked", "aria-busy", "aria-invalid"].includes(name);
}
