// The saved part of a conversation, a page at a time from its end. Messages outlast the events of their turns.

import { conversationPath, get } from "./api.js";
import { attached } from "./attachments.js";
import { attempt } from "./attempt.js";
import { Card } from "./card.js";
import { button, element } from "./dom.js";
import { ending } from "./ending.js";
import { events } from "./events.js";
import { Prose, Reasoning, userMessage } from "./messages.js";

const PAGE = 200;

export class Saved {
  #more = element(
    "div.more",
    { hidden: true },
    button("Show earlier messages", () => this.#showEarlier()),
  );
  node = element("section.turn", {}, this.#more);
  #earlier = null;
  #unjudged = [];
  #outcomes = new Map();
  #recalling = Promise.resolve();

  constructor(id, signal) {
    Object.assign(this, { id, signal });
    const nears = (entries) => entries.at(-1).isIntersecting && this.#showEarlier();
    new IntersectionObserver(nears).observe(this.#more);
  }

  /** Draw the next page back, and give it. */
  async load() {
    const query = new URLSearchParams({ limit: PAGE, before: this.#earlier ?? "" });
    const page = await get(`${conversationPath(this.id)}?${query}`);
    const [nodes, calls] = draw(page);
    const scroller = this.node.closest(".scroller");
    const fromEnd = scroller?.scrollHeight - scroller?.scrollTop;
    this.#earlier = page.earlier;
    this.#more.hidden = !page.earlier;
    this.#more.after(...nodes.filter(Boolean));
    scroller?.scrollTo(0, scroller.scrollHeight - fromEnd);
    this.#recalling = this.#recalling.then(() => this.#recall(page.ended, calls));
    return page;
  }

  #showEarlier() {
    if (this.#earlier) attempt(this.#more, () => this.load());
  }

  /** A message does not say how a call ended or how long it took. Its turn's events do, until they are pruned. */
  async #recall(ended, calls) {
    this.#unjudged.push(...calls.reverse());
    this.#judge();
    for (const { turn } of ended.toReversed()) {
      for (const call of (await callsOf(turn, this.signal)).reverse()) {
        const key = call.tool + call.content;
        (this.#outcomes.get(key) ?? this.#outcomes.set(key, []).get(key)).push(call);
      }
      this.#judge();
    }
  }

  #judge() {
    this.#unjudged = this.#unjudged.filter(({ card, content }) => {
      const call = this.#outcomes.get(card.tool + content)?.shift();
      if (call) card.judge(call.metadata);
      if (call?.child) card.linkChild(call.child);
      if (call?.edited) card.setArguments(call.edited);
      return !call;
    });
  }
}

function draw({ id, messages, ended }) {
  const [nodes, awaited, calls] = [[], [], []]; // results come in call order, and providers reuse call ids
  const endingsAt = (index) => ended.filter(({ at }) => at === index).map((each) => ending(each.turn, each.delegated));
  for (const [index, { role, content, attachments, reasoning_content, tool_calls = [] }] of messages.entries()) {
    nodes.push(...endingsAt(index));
    if (role === "user") nodes.push(userMessage(content), attached(id, attachments));
    if (reasoning_content) nodes.push(new Reasoning(reasoning_content).node);
    if (role === "assistant" && content.trim()) nodes.push(new Prose(content).node);
    for (const { function: called } of tool_calls) {
      awaited.push(new Card(called.name, called.arguments));
      nodes.push(awaited.at(-1).node);
    }
    if (role === "tool") {
      calls.push({ card: awaited.shift(), content });
      calls.at(-1).card.finish(content);
    }
  }
  return [[...nodes, ...endingsAt(messages.length)], calls];
}

async function callsOf(turn, signal) {
  const calls = new Map();
  for await (const { kind, toolCallId, toolCallName, content, metadata, value } of events(turn.id, signal)) {
    if (kind === "TOOL_CALL_START") calls.set(toolCallId, { tool: toolCallName });
    if (kind === "tool_started")
      Object.assign(calls.get(value.toolCallId), { child: value.turnId, edited: value.arguments });
    if (kind === "TOOL_CALL_RESULT") Object.assign(calls.get(toolCallId), { content, metadata });
  }
  return [...calls.values()];
}
