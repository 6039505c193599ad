// One conversation: what is saved, then each turn as it runs, whoever started it, and then those that are queued.

import { Problem, asProblem, conversationPath, get, list, post, turnPath } from "./api.js";
import { download, encode } from "./attachments.js";
import { attempt } from "./attempt.js";
import { Composer } from "./composer.js";
import { advice, button, element, emptyState, href, note, reconcile, setHeading, temporalLink } from "./dom.js";
import { ending } from "./ending.js";
import { takeLead } from "./events.js";
import { userMessage } from "./messages.js";
import { poll } from "./polling.js";
import { Saved } from "./saved.js";
import { keepAtEnd } from "./scrolling.js";
import { markCurrent } from "./sidebar.js";
import { LiveTurn } from "./turn.js";

const PROMISE = "A turn goes on if you close this page, and carries on after a restart.";
const DELETED = "This conversation has been deleted, so the message was not sent. Copy it to a new conversation.";

/** The view of a conversation, of an ephemeral turn, or else of a new conversation. It is live until `signal`. */
export function chat(place, signal) {
  return new Chat(place, signal).node;
}

class Chat {
  #log = element("div.turn");
  #queue = element("div.turn.queue");
  #column = element("div.column.turn", {}, this.#log, this.#queue);
  #scroller = element("div.scroller", {}, this.#column);
  #toEnd = keepAtEnd(this.#scroller, this.#column);
  #conversation = null;
  #shown = new Set();
  #oldestSaved = null;
  #live = null;
  #justEnded = null;
  #busyWith = null;
  #sending = null;
  #hurry = null;

  constructor({ id, ephemeralTurn }, signal) {
    Object.assign(this, { id, ephemeralTurn, signal });
    const controls = { send: (item) => (this.#sending = this.#send(item)), stop: () => this.#stop() };
    this.composer = new Composer(`draft:${id ?? ephemeralTurn ?? ""}`, controls, signal);
    this.node = element("div.chat", {}, this.#scroller, this.composer.node);
    setHeading(id || ephemeralTurn ? "Loading…" : "New conversation");
    if (id || ephemeralTurn) this.#watch();
    else this.#log.append(emptyState("What should the agent do?", element("p", {}, PROMISE)));
  }

  #watch() {
    takeLead(this.signal);
    const giveUp = (error) => {
      if (asProblem(error).passes) throw error;
      if (!this.signal.aborted) this.#giveUp(error);
    };
    this.#hurry = poll(() => this.#refresh().catch(giveUp), this.signal);
  }

  async #refresh() {
    if (this.id && !this.#conversation) await this.#showSaved();
    const asked = this.#sending;
    const turns = await this.#turns();
    if (this.signal.aborted) return;
    const unfinished = turns.filter((turn) => !turn.end_reason);
    if (asked === this.#sending) this.#busyWith = unfinished[0]?.id;
    this.#showEnding(turns);
    const next = !this.#live && !this.#justEnded && turns.find((turn) => !this.#shown.has(turn.id));
    if (next) await this.#showLive(next);
    await this.#live?.show(turns.find(({ id }) => id === this.#live.turn.id) ?? this.#live.turn);
    const queued = unfinished.filter(({ id }) => !this.#shown.has(id));
    reconcile(
      this.#queue,
      queued,
      ({ id }) => id,
      (turn) => this.#queued(turn),
    );
    this.composer.steers = Boolean(this.#busyWith || this.#live);
    if (this.ephemeralTurn) this.composer.node.hidden = !this.#busyWith;
    this.#head(this.#live?.turn ?? turns.at(-1));
  }

  /** Oldest first, less those that ended before the saved messages were read. */
  async #turns() {
    if (this.ephemeralTurn) return [await get(turnPath(this.ephemeralTurn))];
    const { items } = await list("turns", { conversation_id: this.id, limit: this.#shown.size > 0 ? 50 : 100 });
    if (items.length === 0) await get(`${conversationPath(this.id)}?limit=1`); // it may have been deleted
    const saved = items.findLastIndex(({ id }) => id === this.#oldestSaved);
    const isNew = (turn, index) => saved < 0 || index <= saved || !turn.end_reason || this.#shown.has(turn.id);
    return items.filter((turn, index) => !turn.ephemeral && isNew(turn, index)).reverse();
  }

  async #showSaved() {
    const saved = new Saved(this.id, this.signal);
    this.#conversation = await saved.load();
    const { ended, continued_in } = this.#conversation;
    this.#shown = new Set(ended.map(({ turn }) => turn.id));
    this.#oldestSaved = ended[0]?.turn.id;
    this.#log.replaceChildren(saved.node);
    this.composer.node.hidden = Boolean(continued_in);
    const link = continued_in && element("a", { href: href("conversation", continued_in) }, "Go on there.");
    if (link) this.#log.append(note("This conversation was compacted into a new one. ", link));
  }

  async #showLive(turn) {
    const live = new LiveTurn(turn, await get(`${turnPath(turn.id)}/request`));
    this.#shown.add(turn.id);
    this.#log.append((this.#live = live).node);
    live.follow(this.signal, this.#hurry).then(() => {
      [this.#live, this.#justEnded] = [null, live];
      this.#hurry();
    });
  }

  #showEnding(turns) {
    for (const node of this.#log.querySelectorAll(".ending:has(.retry)")) {
      if (!turns.some(({ id, retryable }) => id === node.turnId && retryable)) node.querySelector(".actions").remove();
    }
    const turn = turns.find(({ id }) => id === this.#justEnded?.turn.id);
    if (turn && !turn.end_reason) return;
    if (turn?.status === "stopped" && !turn.started_at) this.#justEnded.node.remove();
    if (turn) this.#log.append(ending(turn));
    this.#justEnded = null;
  }

  #queued(turn) {
    const cancel = button("Cancel", () => attempt(node, () => this.#stopTurn(turn.id)), ".quiet");
    const node = element("div.queued", {}, userMessage(turn.title), element("span.note", {}, "Queued"), cancel);
    return node;
  }

  /** A repeat goes where the first try went, with the same id. A message with files cannot steer, so it queues. */
  async #send(item) {
    item.steers ??= (item.files.length === 0 && this.#busyWith) || "";
    item.conversation ??= this.id ?? item.id;
    const { message, id, steers, conversation, agent, model } = item;
    this.#toEnd();
    if (steers) return post(`${turnPath(steers)}/messages`, { message, message_id: id });
    if (this.id) await this.#checkExists();
    const attachments = await Promise.all(item.files.map(encode));
    const request = {
      message,
      turn_id: id,
      conversation_id: conversation,
      source: "console",
      agent,
      model,
      attachments,
    };
    const turn = await post("turns", request);
    this.#busyWith ??= turn.id;
    this.#sending = Promise.resolve(turn);
    if (!this.id) this.#become(turn.conversation_id);
    return turn;
  }

  async #checkExists() {
    await get(`${conversationPath(this.id)}?limit=1`).catch((error) => {
      throw asProblem(error).status === 404 ? new Problem(404, DELETED) : error;
    });
  }

  // The view stays, and so does the box that is being typed in.
  #become(id) {
    this.id = id;
    this.composer.draftKey = `draft:${id}`;
    if (this.signal.aborted) return;
    history.pushState(null, "", href("conversation", id));
    markCurrent();
    this.#watch();
  }

  /** A message that is on its way may start a turn after the stop, and so that one is stopped too. */
  async #stop() {
    const [running, sending] = [this.#busyWith, this.composer.node.ariaBusy && this.#sending];
    if (running) await this.#stopTurn(running);
    const started = sending && (await sending.catch(asProblem));
    if (started?.id && started.id !== running) await this.#stopTurn(started.id);
  }

  /** The message of a turn that had not begun goes back to the box. */
  async #stopTurn(id) {
    const { stopped } = await post(`${turnPath(id)}/stop`);
    const turn = await get(turnPath(id));
    if (!stopped || turn.started_at || !turn.has_message) return;
    const { message, attachments } = await get(`${turnPath(id)}/request`);
    this.composer.restore(message, []);
    this.composer.restore("", await Promise.all(attachments.map((each) => download(turn.conversation_id, each))));
  }

  #head(turn) {
    const { title, source, parent_id } = this.#conversation ?? turn;
    const label = source === "tool" ? "Parent conversation" : "Forked from";
    const parent = this.#conversation && parent_id && element("a.up", { href: href("conversation", parent_id) }, label);
    if (!this.signal.aborted) setHeading(title || this.id, parent, temporalLink(turn));
  }

  // The box stays if it holds a draft, which can then be copied.
  #giveUp(problem) {
    setHeading("Conversation");
    if (this.#log.firstChild?.className !== "empty" || this.#conversation) {
      this.#log.replaceChildren(
        emptyState("This conversation cannot be shown", element("p", {}, ...advice(problem.message))),
      );
    }
    this.#conversation = this.#busyWith = null;
    this.composer.steers = false;
  }
}
