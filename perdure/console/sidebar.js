// The list of conversations, and the count of turns that need a person.

import { byId, conversationHref, element, reconcile } from "./dom.js";
import { when } from "./time.js";

export let conversationPages = 1;

byId("older").onclick = () => {
  conversationPages += 1;
  dispatchEvent(new Event("changed"));
};

// On a narrow screen the sidebar is a popover.
byId("sidebar").onclick = ({ target }) => {
  if (target.closest("a")) byId("sidebar").togglePopover(false);
};

export function showSidebar(conversations, needy) {
  const waiting = new Set(needy.items.map((turn) => turn.conversation_id));
  const rows = conversations.items
    .filter(({ source }) => source !== "tool") // a delegated task is reached from its card
    .map(({ id, title, updated_at }) => ({ id, title, time: when(updated_at), waits: waiting.has(id) }));
  reconcile(byId("conversations"), rows, JSON.stringify, row);
  byId("no-conversations").hidden = rows.length > 0;
  byId("older").hidden = !conversations.next;
  for (const count of document.querySelectorAll(".count")) {
    count.textContent = `${needy.items.length || ""}${needy.next ? "+" : ""}`;
  }
  markCurrent();
}

export function markCurrent() {
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === (location.hash || "#/") ? "page" : null;
  }
}

function row({ id, title, time, waits }) {
  const mark = waits ? element("span.dot", { role: "img", ariaLabel: "needs you" }) : element("time", {}, time);
  return element("a", { href: conversationHref(id), title }, element("span.cut", {}, title || id), mark);
}
