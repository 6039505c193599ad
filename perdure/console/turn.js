// A turn that is under way, drawn from its events. A reload replays them, and so ends up in the same place.

import { Card } from "./card.js";
import { element } from "./dom.js";
import { events } from "./events.js";
import { Prose, Reasoning, userMessage } from "./messages.js";
import { approvalPrompt, pausePrompt } from "./prompts.js";
import { duration } from "./time.js";

export class LiveTurn {
  #story = element("div.turn");
  #unseen = element("div.turn.unseen");
  #activity = element("p.activity", { role: "status" }, "Working");
  node = element("section.turn", {}, this.#story, this.#unseen, this.#activity);

  #texts = new Map();
  #tools = new Map();
  #cards = new Map();
  #prompts = new Map();
  #retrying = null;

  constructor(id, message) {
    this.id = id;
    if (message) this.#story.append(userMessage(message));
  }

  async follow(signal) {
    const clock = setInterval(() => this.#cards.forEach((card) => card.tick()), 1000);
    try {
      for await (const event of events(this.id, signal)) this.#tell(event);
    } finally {
      clearInterval(clock);
      for (const id of this.#prompts.keys()) this.#close(id);
      for (const node of [this.#retrying, this.#unseen, this.#activity]) node?.remove();
    }
  }

  /** Show a steering message until the model has it. */
  expect(message) {
    return this.#unseen.appendChild(userMessage(message));
  }

  #tell({ kind, timestamp, messageId, toolCallId, toolCallName, delta, content, metadata, value }) {
    switch (kind) {
      case "REASONING_MESSAGE_START":
        return this.#begin(messageId, new Reasoning(), "Thinking");
      case "TEXT_MESSAGE_START":
        return this.#begin(messageId, new Prose(), "Writing");
      case "REASONING_MESSAGE_CONTENT":
      case "TEXT_MESSAGE_CONTENT":
        return this.#texts.get(messageId).add(delta);
      case "message_discarded":
        return this.#texts.forEach(({ node }, id) => id.startsWith(value.messageId) && node.remove());
      case "TOOL_CALL_START":
        return this.#tools.set(toolCallId, toolCallName);
      case "TOOL_CALL_ARGS": // a call's arguments come whole, once the model has finished them
        this.#cards.set(toolCallId, new Card(this.#tools.get(toolCallId), delta));
        return this.#add(this.#cards.get(toolCallId).node);
      case "tool_started":
        if (value.turnId) this.#cards.get(value.toolCallId).linkChild(value.turnId);
        return this.#cards.get(value.toolCallId).start(timestamp);
      case "tool_progress":
        return this.#cards.get(value.toolCallId).progress(value.text);
      case "TOOL_CALL_RESULT":
        this.#retrying?.remove();
        this.#cards.get(toolCallId).finish(content);
        return this.#cards.get(toolCallId).judge(metadata);
      case "approval_requested":
        return this.#ask(value.id, approvalPrompt(this.id, value));
      case "approval_answered":
        return this.#close(value.id);
      case "paused": {
        const retryAt = value.retryAfter && timestamp + value.retryAfter * 1000;
        return this.#ask(value.turnId, pausePrompt(this.id, { ...value, retryAt }));
      }
      case "resumed":
        return this.#close(value.turnId);
      case "retrying":
        this.#add(element("p.note", {}, `Attempt ${value.attempt} in ${duration(value.delay)}. ${value.reason}`));
        return (this.#retrying = this.#story.lastChild);
      case "steered":
        [...this.#unseen.children].find((node) => node.textContent === value.text)?.remove();
        return this.#add(userMessage(value.text));
      case "model_changed":
        return this.#add(element("p.note", {}, `Asking ${value.model} instead. ${value.reason}`));
      case "left_out":
        return this.#add(element("p.note", {}, `${value.model} is asked without ${value.name}. ${value.reason}`));
      case "compacted":
        return this.#add(element("p.note", {}, "Older messages were summarised for the model."));
    }
  }

  #begin(id, text, activity) {
    this.#texts.set(id, text);
    this.#add(text.node, activity);
  }

  #add(node, activity = "Working") {
    this.#retrying?.remove();
    this.#story.append(node);
    this.#activity.textContent = this.#prompts.size ? "Waiting for you" : activity;
  }

  // A prompt stands in for its call's card. A pause has no card here, and nor has a delegated turn's call.
  #ask(id, prompt) {
    this.#close(id);
    this.#prompts.set(id, prompt);
    this.#add(prompt);
    const card = this.#cards.get(id)?.node;
    card?.after(prompt);
    card?.toggleAttribute("hidden", true);
  }

  #close(id) {
    this.#prompts.get(id)?.remove();
    this.#prompts.delete(id);
    this.#cards.get(id)?.node.removeAttribute("hidden");
    if (this.#prompts.size === 0) this.#activity.textContent = "Working";
  }
}
