// What the user and the model say.

import { element } from "./dom.js";
import { markdown } from "./markdown.js";

export const userMessage = (text) => element("p.user", {}, text);

export const attached = (files) => element("p.note", {}, `Attached: ${files.map(({ name }) => name).join(", ")}`);

export class Prose {
  node = element("div.prose");
  #text = "";
  #isDue = false;

  /** However many pieces come at once, they are drawn once. */
  add(text) {
    this.#text += text;
    if (!this.#isDue) requestAnimationFrame(() => this.#draw());
    this.#isDue = true;
    return this;
  }

  #draw() {
    this.#isDue = false;
    this.node.replaceChildren(markdown(this.#text));
  }
}

export class Reasoning {
  #body = element("p");
  node = element("details.reasoning", {}, element("summary", {}, "Reasoning"), this.#body);

  add(text) {
    this.#body.append(text);
    return this;
  }
}
