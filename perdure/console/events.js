// A turn's events, each exactly once, through dropped connections and restarts of the server.
//
// A browser opens six connections to a server at most. So only the tab that was used last holds a stream open, and the
// others fetch what is new each second.

import { asProblem, get, parse, request, turnPath, unreachable } from "./api.js";
import { newId } from "./ids.js";
import { sleep } from "./time.js";

// The server sends a comment every 10 seconds, so a longer silence is a connection that died without a word.
const SILENCE_MS = 30_000;
const TAB = newId();

let lead = new AbortController();
addEventListener("storage", ({ key }) => key === "streaming" && localStorage.getItem(key) !== TAB && lead.abort());

export function takeLead(signal) {
  const take = () => {
    if (lead.signal.aborted) lead = new AbortController();
    localStorage.setItem("streaming", TAB);
  };
  addEventListener("focus", take, { signal });
  if (!document.hidden || !localStorage.getItem("streaming")) take();
  else if (localStorage.getItem("streaming") !== TAB) lead.abort();
}

export async function* events(turnId, leaving) {
  let lastId = 0;
  while (!leaving.aborted) {
    try {
      const leads = !lead.signal.aborted;
      const signal = leads ? AbortSignal.any([leaving, lead.signal]) : leaving;
      const upTo = leads ? Infinity : (await get(turnPath(turnId))).last_event_id;
      for await (const frame of lastId < upTo ? frames(`${turnPath(turnId)}/events`, lastId, signal) : []) {
        const [, id, data] = frame.match(/^id: (\d+)\ndata: (.*)$/s) ?? [];
        if (!id) continue;
        const event = parse(data);
        lastId = Number(id);
        yield { ...event, id: lastId, kind: event.name ?? event.type };
        if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return;
        if (lastId >= upTo) break;
      }
    } catch (error) {
      if (!asProblem(error).passes) return; // the turn was deleted
    }
    await sleep(1);
  }
}

// EventSource would do this, but it cannot send the token.
async function* frames(path, lastId, leaving) {
  const silence = new AbortController();
  const watch = () => setTimeout(() => silence.abort(), SILENCE_MS);
  let timer = watch();
  try {
    const signal = AbortSignal.any([leaving, silence.signal]);
    const response = await request(path, { headers: { "Last-Event-ID": lastId }, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ;) {
      const { value, done } = await reader.read().catch(unreachable);
      if (done) return;
      clearTimeout(timer);
      timer = watch();
      const parts = (rest + value).split("\n\n");
      rest = parts.pop();
      for (const [index, part] of parts.entries()) {
        if (index % 200 === 199) await sleep(0); // a long replay leaves the page time to draw
        yield part;
      }
    }
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}
