import { Problem } from "./api.js";
import { advice, element } from "./dom.js";

/** Do what a control in `form` asks for, one thing at a time, and say there why if it fails. */
export async function attempt(form, action) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  form.querySelector(":scope > .problem")?.remove();
  try {
    await action();
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    form.append(element("p.problem", { role: "alert" }, ...advice(error.message)));
  } finally {
    form.ariaBusy = null;
  }
}
