// The HTTP API. Paths are relative, so the console also works under a proxy's prefix.

import { signOut, token } from "./session.js";

/** A request that failed, in words for a person. `status` is 0 if the server was not reached. */
export class Problem extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get passes() {
    return this.status === 0 || this.status >= 500;
  }
}

export const turnPath = (id) => `turns/${encodeURIComponent(id)}`;

export async function get(path) {
  return read(await request(path));
}

export async function post(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  const reply = await read(await request(path, { method: "POST", headers, body: JSON.stringify(body) }));
  dispatchEvent(new Event("changed"));
  return reply;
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
  headers = { ...headers, Authorization: `Bearer ${token()}` };
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store" }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) signOut({ refused: true });
  const problem = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw new Problem(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

export function unreachable() {
  throw new Problem(0, "The server cannot be reached.");
}

function read(response) {
  return response.json().catch(unreachable);
}
