// A turn's events, each exactly once, through dropped connections and restarts of the server.

import { Problem, request, turnPath, unreachable } from "./api.js";
import { sleep } from "./time.js";

// The server sends a comment every 10 seconds, so a longer silence is a connection that died without a word.
const SILENCE_MS = 30_000;

export async function* events(turnId, signal) {
  let lastId = "0";
  while (!signal.aborted) {
    try {
      for await (const frame of frames(`${turnPath(turnId)}/events`, lastId, signal)) {
        const [, id, data] = frame.match(/^id: (\d+)\ndata: (.*)$/s) ?? [];
        if (!id) continue;
        lastId = id;
        const event = JSON.parse(data);
        yield { ...event, kind: event.name ?? event.type };
        if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return;
      }
    } catch (error) {
      if (!(error instanceof Problem && error.passes)) throw error;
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
      yield* parts;
    }
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}
