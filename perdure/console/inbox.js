// The turns that need a person.

import { conversationHref, element, emptyState, reconcile, setHeading, temporalLink } from "./dom.js";
import { approvalPrompt, pausePrompt } from "./prompts.js";
import { when } from "./time.js";

const entries = element("div.entries");
const hint = element("p", {}, "Turns that wait for an approval, or are paused, show here.");
const nothing = emptyState("Nothing needs you", hint);
const more = element("p.note", { hidden: true }, "These are the newest. Older ones show as you answer.");
nothing.hidden = true;

export function inbox() {
  setHeading("Inbox");
  return element("div.scroller", {}, element("div.column", {}, entries, nothing, more));
}

export function showInbox({ items, next }) {
  const keyOf = (turn) => JSON.stringify([turn.id, turn.approvals.map(({ id }) => id), pauseOf(turn)]);
  reconcile(entries, items, keyOf, entry);
  nothing.hidden = items.length > 0;
  more.hidden = !next;
}

function entry(turn) {
  const title = element("a.cut", { href: conversationHref(turn.conversation_id) }, turn.title);
  return element(
    "article",
    {},
    element("h2", {}, title, element("time", {}, when(turn.created_at)), temporalLink(turn)),
    ...turn.approvals.map((approval) => approvalPrompt(turn.id, approval)),
    turn.status === "paused" && pausePrompt(turn.id, pauseOf(turn)),
  );
}

function pauseOf(turn) {
  return { reason: turn.pause_reason, error: turn.error, retryAt: turn.next_retry_at };
}
