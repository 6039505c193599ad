// One conversation: what is saved, and then each turn as it runs, whoever started it.

import { Problem, get, list, post, turnPath } from "./api.js";
import { Composer } from "./composer.js";
import { advice, conversationHref, element, emptyState, setHeading, temporalLink } from "./dom.js";
import { ending } from "./prompts.js";
import { Saved } from "./saved.js";
import { Pulse } from "./time.js";
import { LiveTurn } from "./turn.js";

/** The view of a conversation, or of a new one if `id` is null. It stays live until `signal` is aborted. */
export function chat(id, signal) {
  return new Chat(id, signal).node;
}

class Chat {
  #log = element("div.column.turn");
  #scroller = element("div.scroller", {}, this.#log);
  #pulse = new Pulse();
  #follows = true;
  #shown = null;
  #live = null;
  #justEnded = null;
  #ending = null;
  #unsent = null;

  constructor(id, signal) {
    Object.assign(this, { id, signal });
    this.composer = new Composer(`draft:${id ?? ""}`, {
      send: (message) => (this.#live ? this.#steer(message) : this.#start(message)),
      stop: () => post(`${turnPath(this.#live.id)}/stop`),
    });
    this.node = element("div.chat", {}, this.#scroller, this.composer.node);
    setHeading(id ? "Loading…" : "New conversation");
    if (id) {
      addEventListener("changed", () => this.#pulse.skip(), { signal });
      this.#keepAtEnd();
      this.#keepUp();
    } else {
      const promise = "A turn goes on if you close this page, and carries on after a restart.";
      this.#log.append(emptyState("What should the agent do?", element("p", {}, promise)));
    }
  }

  async #keepUp() {
    while (!this.signal.aborted) {
      try {
        if (!this.#shown) await this.#showSaved();
        const turns = await this.#turns();
        this.#showEnding(turns);
        const next = turns.findLast((turn) => !this.#shown.has(turn.id));
        await (next ? this.#showLive(next) : this.#pulse.wait(document.hidden ? 30 : 3));
      } catch (error) {
        if (!(error instanceof Problem)) throw error;
        if (!error.passes) return this.#giveUp(error);
        await this.#pulse.wait(1);
      }
    }
  }

  async #showSaved() {
    const ended = async () => (await this.#turns()).filter((turn) => turn.end_reason);
    const before = await ended();
    const conversation = await get(`conversations/${encodeURIComponent(this.id)}`);
    // A turn that ended meanwhile may or may not be in those messages.
    if ((await ended()).some(({ id }) => !before.some((turn) => turn.id === id))) return this.#showSaved();

    const saved = new Saved(conversation.messages);
    this.title = conversation.title || conversation.id;
    this.#shown = new Set(before.map((turn) => turn.id));
    this.#log.replaceChildren(saved.node);
    this.#head(before[0]);
    this.#justEnded = before[0]?.id;
    if (conversation.continued_in) this.#pointTo(conversation.continued_in);
    saved.recall(before, this.signal);
  }

  async #showLive(turn) {
    const { message, ephemeral } = await get(`${turnPath(turn.id)}/request`);
    this.#shown.add(turn.id);
    if (ephemeral) return;
    this.#head(turn);
    this.#ending?.querySelector(".actions")?.remove();
    this.#live = new LiveTurn(turn.id, turn.retry_of ? null : message);
    this.#log.append(this.#live.node);
    this.composer.steers = true;
    await this.#live.follow(this.signal);
    this.#live = null;
    this.composer.steers = false;
    this.#justEnded = turn.id;
  }

  #showEnding(turns) {
    const turn = turns.find(({ id, end_reason }) => id === this.#justEnded && end_reason);
    if (!turn) return;
    this.#justEnded = null;
    this.#ending = ending(turn);
    if (this.#ending) this.#log.append(this.#ending);
  }

  async #start(message) {
    // If the reply is lost, sending again names the same turn, and so repeats nothing.
    if (this.#unsent?.message !== message) this.#unsent = { message, turn_id: newId(message) };
    const turn = await post("turns", { ...this.#unsent, conversation_id: this.id, source: "console" });
    this.#unsent = null;
    this.#follows = true;
    if (!this.id && !this.signal.aborted) location.hash = conversationHref(turn.conversation_id);
  }

  async #steer(message) {
    const shown = this.#live.expect(message);
    this.#follows = true;
    try {
      await post(`${turnPath(this.#live.id)}/messages`, { message });
    } catch (error) {
      shown.remove();
      throw error;
    }
  }

  async #turns() {
    return (await list("turns", { conversation_id: this.id })).items;
  }

  #head(turn) {
    if (!this.signal.aborted) setHeading(this.title, turn && temporalLink(turn));
  }

  #pointTo(id) {
    const link = element("a", { href: conversationHref(id) }, "Go on there.");
    this.#log.append(element("p.note", {}, "This conversation was compacted into a new one. ", link));
    this.composer.node.hidden = true;
  }

  #giveUp(problem) {
    this.title = "Conversation";
    this.#head(null);
    const why = element("p", {}, ...advice(problem.message));
    this.#log.replaceChildren(emptyState("This conversation cannot be shown", why));
    this.composer.node.hidden = true;
  }

  // New text scrolls into view, unless the reader has scrolled up or is unfolding something.
  #keepAtEnd() {
    const scroller = this.#scroller;
    let top = 0;
    scroller.onscroll = () => {
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
      this.#follows = isAtEnd || (this.#follows && scroller.scrollTop >= top);
      top = scroller.scrollTop;
    };
    scroller.onclick = ({ target }) => {
      if (target.closest("summary") && scroller.scrollTop > 0) this.#follows = false;
    };
    const observer = new ResizeObserver(() => this.#follows && scroller.scrollTo(0, scroller.scrollHeight));
    for (const node of [scroller, this.#log]) observer.observe(node);
  }
}

/** Like the server's own ids, one that a person can recognise in the Temporal UI. */
function newId(message) {
  const words = message.slice(0, 200).toLowerCase().split(/\s+/);
  const random = [...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0"));
  return [...words.filter((word) => /^[a-z]{1,12}$/.test(word)).slice(0, 4), random.join("")].join("-");
}
