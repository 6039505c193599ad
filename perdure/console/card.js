// The card of one tool call: its arguments, its output as it comes, and how it ended.

import { asProblem, get, turnPath } from "./api.js";
import { gist, parseArguments, wholeArguments } from "./arguments.js";
import { element, setText, turnHref } from "./dom.js";
import { duration } from "./time.js";

const LIVE_CHARACTERS = 30_000;
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;
const OUTCOMES = { ok: "", error: "failed", denied: "denied", unknown: "outcome unknown", interrupted: "interrupted" };

export class Card {
  #state = element("span.state");
  #gist = element("code.cut");
  #arguments = element("div");
  #output = element("pre.output");
  #given = null;
  #startedAt = null;
  #touched = false;

  constructor(tool, argumentsText) {
    this.tool = tool;
    const summary = element("summary", {}, element("span.tool", {}, tool), this.#gist, this.#state);
    summary.onclick = () => (this.#touched = true);
    this.node = element(
      "details.card",
      { ontoggle: () => this.#drawArguments() },
      summary,
      this.#arguments,
      this.#output,
    );
    this.setArguments(parseArguments(argumentsText));
  }

  setArguments(given) {
    this.#given = given;
    setText(this.#gist, gist(given));
    this.#arguments.replaceChildren();
    this.#drawArguments();
  }

  start(timestamp) {
    this.#startedAt = timestamp;
    this.node.dataset.state = "running";
    this.tick();
  }

  tick() {
    if (this.#startedAt) setText(this.#state, duration(Math.floor((Date.now() - this.#startedAt) / 1000)));
  }

  progress(text) {
    const output = this.#output;
    const shown = output.firstChild ?? output.appendChild(new Text());
    shown.appendData(text.replace(TERMINAL_CODES, ""));
    shown.deleteData(0, Math.max(0, shown.length - LIVE_CHARACTERS));
    this.#unfold(true);
    output.onscroll = () => (output.isHeld = output.scrollHeight - output.scrollTop - output.clientHeight > 24);
    requestAnimationFrame(() => output.isHeld || !this.node.open || output.scrollTo(0, output.scrollHeight));
  }

  async linkChild(turnId) {
    const child = await get(turnPath(turnId)).catch(asProblem);
    if (child.id) this.node.append(element("a.child", { href: turnHref(child) }, "Open the delegated task"));
    if (this.#startedAt) this.#unfold(true);
  }

  finish(content) {
    this.#startedAt = null;
    setText(this.#output, content.replace(TERMINAL_CODES, ""));
    this.#unfold(false);
  }

  judge({ outcome, seconds }) {
    this.node.dataset.state = outcome;
    setText(this.#state, [OUTCOMES[outcome], seconds && duration(seconds)].filter(Boolean).join(" · "));
  }

  // Most cards are never opened, and a whole file may be among the arguments.
  #drawArguments() {
    if (this.node.open && !this.#arguments.firstChild)
      this.#arguments.append(wholeArguments(this.tool, this.#given) ?? "");
  }

  // Once a person has folded or unfolded the card, or selected text in it, that stands.
  #unfold(open) {
    if (!this.#touched && !this.node.contains(getSelection().anchorNode)) this.node.open = open;
  }
}
