// The token: it arrives in the address or the form, and every tab shares it until it is refused or signed out.

import { byId } from "./dom.js";

export const token = () => localStorage.getItem("token");

byId("sign-out").onclick = () => {
  localStorage.clear();
  forgetDrafts();
};

addEventListener("storage", ({ key }) => {
  if (key === null) forgetDrafts();
  if (key === "token") location.reload();
});

/** Gives false if the address has a token that the server refuses. That one signs nobody out. */
export async function takeTokenFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return true;
  history.replaceState(null, "", "#/");
  return keep(given);
}

export function askForToken(wasRefused) {
  const form = byId("sign-in");
  form.hidden = false;
  byId("refused").hidden = !wasRefused && !sessionStorage.getItem("refused");
  sessionStorage.removeItem("refused");
  form.token.focus();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (await keep(form.token.value)) location.reload();
    else byId("refused").hidden = false;
  };
}

/** Drafts stay, since the same person will most likely sign in again. */
export function dropRefused(refused) {
  if (refused !== token()) return;
  sessionStorage.setItem("refused", "yes");
  localStorage.removeItem("token");
  location.reload();
}

async function keep(typed) {
  // `fetch` throws on a header that is not ASCII. No token is like that, so let the server refuse it.
  const given = typed.trim().replace(/[^ -~]/g, "?");
  const asked = { headers: { Authorization: `Bearer ${given}` }, signal: AbortSignal.timeout(8000) };
  const { ok, status } = await fetch("v1/me", asked).catch(() => ({}));
  if (ok || (status !== 401 && !token())) localStorage.setItem("token", given);
  return status !== 401;
}

function forgetDrafts() {
  sessionStorage.clear();
  addEventListener("pagehide", () => sessionStorage.clear()); // a send may still be on its way
  location.reload();
}
