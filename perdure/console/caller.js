// Whom the token speaks for, and what they may choose.

import { get } from "./api.js";

export const caller = { end_user: false, offers: null };

export async function refreshCaller() {
  Object.assign(caller, await get("me"));
  document.body.classList.toggle("end-user", caller.end_user);
  dispatchEvent(new Event("offers"));
}
