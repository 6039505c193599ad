// The page: sign in, and show the view that the address names.

import { notify } from "./attempt.js";
import { caller, refreshCaller } from "./caller.js";
import { chat } from "./chat.js";
import { byId } from "./dom.js";
import { inbox, refreshInbox } from "./inbox.js";
import { poll, warn } from "./polling.js";
import { review } from "./review.js";
import { askForToken, takeTokenFromAddress, token } from "./session.js";
import { markCurrent, watchConversations } from "./sidebar.js";

const OLD_LINK = "The server refused that link's token. You are still signed in as before.";
const NO_WORKER = "No worker is running, so turns wait. Start one with “perdure worker”.";

let view = null;

const isTaken = await takeTokenFromAddress();
addEventListener("hashchange", async () => {
  const before = token();
  const isTaken = await takeTokenFromAddress();
  if (token() !== before) return location.reload();
  if (!token()) return askForToken(!isTaken);
  if (!isTaken) notify(OLD_LINK);
  if (view) route();
});

if (token()) {
  if (!isTaken) notify(OLD_LINK);
  poll(async () => {
    await refreshCaller();
    warn("worker", !caller.offers && !caller.end_user && NO_WORKER);
    if (!view) open();
  });
} else {
  askForToken(!isTaken);
}

function open() {
  byId("app").hidden = false;
  route();
  watchConversations();
  poll(refreshInbox);
}

function route() {
  view?.abort();
  view = new AbortController();
  byId("view").replaceChildren(choose(new URLSearchParams(location.hash.slice(2)), view.signal));
  byId("view").querySelector(".composer textarea")?.focus();
  markCurrent();
}

function choose(address, signal) {
  if (address.has("inbox") && !caller.end_user) return inbox();
  if (address.has("review") && !caller.end_user) return review(address.get("review"), signal);
  return chat({ id: address.get("conversation"), ephemeralTurn: address.get("turn") }, signal);
}
