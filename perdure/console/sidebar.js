// The list of conversations, by last activity, with a mark on those that run or need a person.

import { list } from "./api.js";
import { byId, element, href, reconcile, setText } from "./dom.js";
import { poll } from "./polling.js";
import { when } from "./time.js";

let pages = 1;
let conversations = [];
let running = new Set();
let needy = new Set();

// On a narrow screen the sidebar is a popover.
byId("sidebar").onclick = ({ target }) => {
  if (target.closest("a")) byId("sidebar").togglePopover(false);
};

export function watchConversations() {
  const hurry = poll(refresh);
  let typing;
  byId("search").oninput = () => {
    pages = 1;
    clearTimeout(typing);
    typing = setTimeout(hurry, 200);
  };
  byId("older").onclick = () => {
    pages += 1;
    hurry();
  };
}

export function markNeedy(turns) {
  needy = conversationsOf(turns);
  draw();
}

export function markCurrent() {
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === (location.hash || "#/") ? "page" : null;
  }
}

async function refresh() {
  const search = byId("search").value.trim();
  const [found, live] = await Promise.all([
    list("conversations", { order: "activity", delegated: false, search }, pages),
    list("turns", "status=running&status=queued&limit=100"),
  ]);
  conversations = found.items;
  running = conversationsOf(live.items);
  setText(byId("no-conversations"), conversations.length > 0 ? "" : search ? "Nothing matches." : "None yet.");
  byId("older").hidden = !found.next;
  draw();
}

const conversationsOf = (turns) => new Set(turns.filter((turn) => !turn.ephemeral).map((turn) => turn.conversation_id));

function draw() {
  const rows = conversations.map(({ id, title, updated_at }) => {
    const mark = needy.has(id) ? "needs you" : running.has(id) ? "running" : null;
    return { id, title, mark, time: when(updated_at) };
  });
  reconcile(byId("conversations"), rows, JSON.stringify, row);
  markCurrent();
}

function row({ id, title, time, mark }) {
  const end = mark ? element("span.dot", { role: "img", ariaLabel: mark, title: mark }) : element("time", {}, time);
  return element("a", { href: href("conversation", id), title }, element("span.cut", {}, title || id), end);
}
