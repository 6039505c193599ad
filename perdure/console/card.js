// The card of one tool call: its arguments, its output as it comes, and how it ended.

import { get, turnPath } from "./api.js";
import { gist, parseArguments, wholeArguments } from "./arguments.js";
import { conversationHref, element } from "./dom.js";
import { duration } from "./time.js";

const LIVE_CHARACTERS = 30_000;
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;
const OUTCOMES = { ok: "", error: "failed", denied: "denied", unknown: "outcome unknown", interrupted: "interrupted" };

export class Card {
  #state = element("span.state");
  #output = element("pre.output");
  #startedAt = null;
  #touched = false;

  constructor(tool, argumentsText) {
    const given = parseArguments(argumentsText);
    const name = element("span.tool", {}, tool);
    const summary = element("summary", {}, name, element("code.cut", {}, gist(given)), this.#state);
    summary.onclick = () => (this.#touched = true);
    this.node = element("details.card", {}, summary, wholeArguments(tool, given), this.#output);
  }

  start(timestamp) {
    this.#startedAt = timestamp;
    this.node.dataset.state = "running";
    this.tick();
  }

  tick() {
    if (this.#startedAt) this.#state.textContent = duration(Math.floor((Date.now() - this.#startedAt) / 1000));
  }

  progress(text) {
    const output = this.#output;
    const follows = output.scrollHeight - output.scrollTop - output.clientHeight < 24;
    this.#show((output.textContent + text).slice(-LIVE_CHARACTERS));
    this.#unfold(true);
    if (follows) output.scrollTop = output.scrollHeight;
  }

  async linkChild(turnId) {
    const { conversation_id } = await get(turnPath(turnId));
    this.node.append(element("a.child", { href: conversationHref(conversation_id) }, "Open the delegated task"));
    if (this.#startedAt) this.#unfold(true);
  }

  finish(content) {
    this.#startedAt = null;
    this.#show(content);
    this.#unfold(false);
  }

  judge({ outcome, seconds }) {
    this.node.dataset.state = outcome;
    this.#state.textContent = [OUTCOMES[outcome], seconds && duration(seconds)].filter(Boolean).join(" · ");
  }

  #show(text) {
    this.#output.textContent = text.replace(TERMINAL_CODES, "");
  }

  // Once a person has folded or unfolded the card, that stands.
  #unfold(open) {
    if (!this.#touched) this.node.open = open;
  }
}
