// The saved part of a conversation. It is drawn from messages, which outlast the events of their turns.

import { Card } from "./card.js";
import { element } from "./dom.js";
import { events } from "./events.js";
import { attached, Prose, Reasoning, userMessage } from "./messages.js";

const RECALLED_TURNS = 20;

export class Saved {
  node = element("section.turn");
  #calls = [];

  constructor(messages) {
    const awaited = []; // results come in call order, and providers reuse call ids
    for (const { role, content, attachments, reasoning_content, tool_calls = [] } of messages) {
      if (role === "user") this.node.append(userMessage(content));
      if (role === "user" && attachments) this.node.append(attached(attachments));
      if (reasoning_content) this.node.append(new Reasoning().add(reasoning_content).node);
      if (role === "assistant" && content.trim()) this.node.append(new Prose().add(content).node);
      for (const { function: called } of tool_calls) {
        const card = new Card(called.name, called.arguments);
        awaited.push({ card, tool: called.name });
        this.node.append(card.node);
      }
      if (role === "tool") {
        const call = awaited.shift();
        call.card.finish(content);
        this.#calls.push({ ...call, content });
      }
    }
  }

  /** A message does not say how a call ended or how long it took. Its turn's events do, until they are pruned. */
  async recall(newestTurns, signal) {
    for (const turn of newestTurns.slice(0, RECALLED_TURNS)) {
      if (this.#calls.length === 0) return;
      for (const { tool, content, metadata, child } of (await callsOf(turn, signal)).reverse()) {
        const index = this.#calls.findLastIndex((call) => call.tool === tool && call.content === content);
        if (index < 0) continue;
        const [{ card }] = this.#calls.splice(index, 1);
        card.judge(metadata);
        if (child) card.linkChild(child);
      }
    }
  }
}

async function callsOf(turn, signal) {
  const calls = new Map();
  for await (const { kind, toolCallId, toolCallName, content, metadata, value } of events(turn.id, signal)) {
    if (kind === "TOOL_CALL_START") calls.set(toolCallId, { tool: toolCallName });
    if (kind === "tool_started") calls.get(value.toolCallId).child = value.turnId;
    if (kind === "TOOL_CALL_RESULT") Object.assign(calls.get(toolCallId), { content, metadata });
  }
  return [...calls.values()];
}
