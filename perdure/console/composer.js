// The box to type in. It starts a turn, or steers and stops the one that is under way.

import { attempt } from "./attempt.js";
import { element } from "./dom.js";

export class Composer {
  #box = element("textarea", { rows: 1, ariaLabel: "Message" });
  #stop = element("button", { type: "button" }, "Stop");
  #send = element("button.primary");
  node = element("form.composer.column", {}, element("div.field", {}, this.#box, this.#stop, this.#send));

  /** What is typed is kept under `draftKey` until it is sent, so that it outlasts a reload. */
  constructor(draftKey, { send, stop }) {
    const box = this.#box;
    box.value = sessionStorage.getItem(draftKey) ?? "";
    box.oninput = () => sessionStorage.setItem(draftKey, box.value);
    box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.node.requestSubmit();
    };
    this.#stop.onclick = () => attempt(this.node, stop);
    this.node.onsubmit = (event) => {
      event.preventDefault();
      const typed = box.value;
      if (!typed.trim()) return;
      attempt(this.node, async () => {
        await send(typed.trim());
        box.value = box.value.replace(typed, ""); // keeps what was typed since
        box.oninput();
      });
    };
    this.steers = false;
  }

  set steers(steers) {
    this.#box.placeholder = steers ? "Steer this turn…" : "Message the agent…";
    this.#send.textContent = steers ? "Steer" : "Send";
    this.#stop.hidden = !steers;
  }
}
