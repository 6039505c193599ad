// The turns that need a person: those that wait, are paused, or have failed and can be retried.

import { asProblem, list } from "./api.js";
import { attempt, notify } from "./attempt.js";
import { caller } from "./caller.js";
import { button, element, emptyState, note, setHeading, setText, setTitle, temporalLink, turnHref } from "./dom.js";
import { causeOf, failurePrompt, needsOf, retry } from "./prompts.js";
import { markNeedy } from "./sidebar.js";
import { SteadyList } from "./steady.js";
import { when } from "./time.js";

const entries = new SteadyList(element("div.entries"));
const hint = element("p", {}, "Turns that wait for you, are paused or have failed show here.");
const nothing = Object.assign(emptyState("Nothing needs you", hint), { hidden: true });
const more = Object.assign(note("These are the newest. Older ones show as you answer."), { hidden: true });
let stuck = [];

export function inbox() {
  setHeading("Inbox");
  return element("div.scroller", {}, element("div.column", {}, entries.node, nothing, more));
}

export async function refreshInbox() {
  const [waiting, failed] = await Promise.all([
    list("turns", "status=waiting&status=paused&limit=100"),
    caller.end_user ? { items: [] } : list("turns", "retryable=true&limit=50"),
  ]);
  const dismissed = JSON.parse(localStorage.getItem("dismissed") ?? "[]");
  const turns = [...failed.items.filter(({ id }) => !dismissed.includes(id)), ...waiting.items];
  turns.sort((one, other) => Date.parse(one.created_at) - Date.parse(other.created_at));
  stuck = turns.filter(({ status, pause_reason }) => status !== "waiting" && pause_reason !== "shutdown");

  const count = `${turns.length || ""}${turns.length && (waiting.next || failed.next) ? "+" : ""}`;
  for (const node of document.querySelectorAll(".count")) setText(node, count);
  setTitle({ waiting: count });
  markNeedy(turns);
  if (caller.end_user) return;

  entries.show((await Promise.all(turns.map(entriesOf))).flat());
  for (const all of entries.node.querySelectorAll(".all")) {
    const alike = stuck.filter((turn) => kindOf(turn) === all.kind).length;
    all.style.visibility = alike > 1 ? "" : "hidden"; // it keeps its room, so that nothing moves
    all.title = `Retry the ${alike} turns with this cause`;
  }
  nothing.hidden = turns.length > 0;
  more.hidden = !count.endsWith("+");
}

async function entriesOf(turn) {
  const failure = {
    key: turn.id,
    draw: () =>
      failurePrompt(
        turn,
        button("Dismiss", () => dismiss(turn), ".quiet"),
      ),
  };
  const needs = turn.end_reason ? [failure] : await needsOf(turn);
  return needs.map(({ key, draw }) => ({ key, draw: () => entry(turn, draw()) }));
}

function entry(turn, prompt) {
  const title = element("a.cut", { href: turnHref(turn) }, turn.title);
  if (stuck.includes(turn)) {
    const all = button("Retry all", () => attempt(prompt, () => retryAll(turn)), ".all");
    prompt.querySelector(".actions").append(Object.assign(all, { kind: kindOf(turn) }));
  }
  const heading = element("h2", {}, title, element("time", {}, when(turn.created_at)), temporalLink(turn));
  return element("article", {}, heading, prompt);
}

// A failure has no reason but its text, in which only the numbers and the ids differ from turn to turn.
const kindOf = (turn) => turn.pause_reason ?? `${turn.end_reason} ${turn.error?.replace(/\w*\d\w*/g, "")}`;

async function retryAll(like) {
  const alike = stuck.filter((turn) => kindOf(turn) === kindOf(like));
  const problems = [];
  for (const turn of alike) await retry(turn).catch((error) => problems.push(asProblem(error).message));
  if (problems.length > 0)
    notify(`${causeOf(like)}: ${problems.length} of ${alike.length} were not retried. `, problems[0]);
}

function dismiss({ id }) {
  const dismissed = JSON.parse(localStorage.getItem("dismissed") ?? "[]");
  localStorage.setItem("dismissed", JSON.stringify([...dismissed.slice(-500), id]));
  dispatchEvent(new Event("changed"));
}
