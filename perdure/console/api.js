// The HTTP API. Paths are relative, so the console also works under a proxy's prefix.

import { dropRefused, token } from "./session.js";

const READ_SECONDS = 8;
const WRITE_SECONDS = 120;

/** A request that failed, in words for a person. `status` is 0 if the server did not answer. */
export class Problem extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get passes() {
    return this.status === 0 || this.status >= 500;
  }
}

/** For `catch`: gives a `Problem` back, and throws anything else on. */
export function asProblem(error) {
  if (error instanceof Problem) return error;
  throw error;
}

export const turnPath = (id) => `turns/${encodeURIComponent(id)}`;
export const conversationPath = (id) => `conversations/${encodeURIComponent(id)}`;

export async function get(path, seconds = READ_SECONDS) {
  return read(await request(path, { signal: AbortSignal.timeout(seconds * 1000) }));
}

export async function post(path, body = {}) {
  const sent = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  try {
    return await read(await request(path, { ...sent, signal: AbortSignal.timeout(WRITE_SECONDS * 1000) }));
  } finally {
    dispatchEvent(new Event("changed"));
  }
}

/** The first `pages` pages of a list, as one. */
export async function list(path, filters, pages = 1) {
  const query = new URLSearchParams(filters);
  const items = [];
  for (;;) {
    const page = await get(`${path}?${query}`);
    items.push(...page.items);
    if (!page.next || --pages === 0) return { items, next: page.next };
    query.set("after", page.next);
  }
}

export async function request(path, { headers, ...options } = {}) {
  const used = token();
  headers = { ...headers, Authorization: `Bearer ${used}` };
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store" }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) dropRefused(used);
  const problem = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw new Problem(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

export function unreachable() {
  throw new Problem(0, "The server did not answer.");
}

/** An integer that a double would round, such as an account's number, keeps its digits. */
export function parse(text) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, found) => (isRounded(value) ? JSON.rawJSON(found.source) : value));
}

function read(response) {
  return response.text().then(parse).catch(unreachable);
}
