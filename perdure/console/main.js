// The page: sign in, show the view that the address names, and keep the sidebar and the inbox fresh.

import { Problem, get, list } from "./api.js";
import { chat } from "./chat.js";
import { byId } from "./dom.js";
import { inbox, showInbox } from "./inbox.js";
import { askForToken, takeTokenFromAddress, token } from "./session.js";
import { conversationPages, markCurrent, showSidebar } from "./sidebar.js";
import { Pulse } from "./time.js";

const pulse = new Pulse();
let view = new AbortController();

takeTokenFromAddress();
if (token()) {
  byId("app").hidden = false;
  addEventListener("hashchange", route);
  addEventListener("changed", () => pulse.skip());
  document.addEventListener("visibilitychange", () => dispatchEvent(new Event("changed")));
  route();
  keepFresh();
} else {
  askForToken();
}

function route() {
  view.abort();
  view = new AbortController();
  const address = new URLSearchParams(location.hash.slice(2));
  byId("view").replaceChildren(address.has("inbox") ? inbox() : chat(address.get("conversation"), view.signal));
  byId("view").querySelector("textarea")?.focus();
  markCurrent();
}

async function keepFresh() {
  for (;;) {
    try {
      const [conversations, needy, status] = await Promise.all([
        list("conversations", {}, conversationPages),
        list("turns", "status=waiting&status=paused&limit=100"),
        get("status"),
      ]);
      showSidebar(conversations, needy);
      showInbox(needy);
      warn(status.workers ? "" : "No worker is running, so turns wait. Start one with “perdure worker”.");
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      warn(`${error.message} Trying again…`);
    }
    await pulse.wait(document.hidden ? 30 : 3);
  }
}

function warn(text) {
  // A screen reader says an alert again each time that it is written.
  if (byId("banner").textContent !== text) byId("banner").textContent = text;
}
