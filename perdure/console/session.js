// The token: it arrives in the address or the form, and stays in this browser until it is refused or signed out.

import { byId } from "./dom.js";

export const token = () => localStorage.getItem("token");

byId("sign-out").onclick = () => signOut();
addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());

export function takeTokenFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return false;
  history.replaceState(null, "", "#/");
  keep(given);
  return true;
}

export function askForToken() {
  const form = byId("sign-in");
  form.hidden = false;
  byId("refused").hidden = !sessionStorage.getItem("refused");
  sessionStorage.removeItem("refused");
  form.token.focus();
  form.onsubmit = (event) => {
    event.preventDefault();
    keep(form.token.value);
    location.reload();
  };
}

export function signOut({ refused = false } = {}) {
  if (refused) sessionStorage.setItem("refused", "yes");
  localStorage.removeItem("token");
  location.reload();
}

function keep(given) {
  // `fetch` throws on a header that is not ASCII. No token is like that, so let the server refuse it.
  localStorage.setItem("token", given.trim().replace(/[^ -~]/g, "?"));
}
