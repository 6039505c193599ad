// Doing what a control asks for, and saying so when it fails.

import { asProblem } from "./api.js";
import { advice, button, byId, element } from "./dom.js";

/** One thing at a time in `form`. What someone else has overtaken gets a notice, since the form is about to go. */
export async function attempt(form, action) {
  if (form.ariaBusy) return;
  Object.assign(form, { ariaBusy: "true", wasUsed: true });
  form.querySelector(":scope > .problem")?.remove();
  try {
    await action();
  } catch (error) {
    const { status, message } = asProblem(error);
    if (status === 404 || status === 409 || !form.isConnected) notify(form.ariaLabel && `${form.ariaLabel}: `, message);
    else form.append(element("p.problem", { role: "alert" }, ...advice(status ? message : `${message} Try again.`)));
  } finally {
    form.ariaBusy = null;
  }
}

/** It stays until it is dismissed, and floats, so that it moves nothing. */
export function notify(...parts) {
  const text = element("p", {}, ...advice(parts.filter(Boolean).join("")));
  const dismiss = button("Dismiss", () => dismiss.parentNode.remove(), ".quiet");
  byId("notices").append(element("div.notice", { role: "alert" }, text, dismiss));
}
