// What the user and the model say.

import { element, morph } from "./dom.js";
import { markdown } from "./markdown.js";

export const userMessage = (text) => element("p.user", {}, text);

export class Prose {
  node = element("div.prose");
  #text = "";
  #isDue = false;

  constructor(text = "") {
    this.#text = text;
    if (text) this.#draw();
  }

  /** However many pieces come at once, they are drawn once. */
  add(text) {
    this.#text += text;
    if (!this.#isDue) requestAnimationFrame(() => this.#draw());
    this.#isDue = true;
  }

  #draw() {
    this.#isDue = false;
    morph(this.node, [...markdown(this.#text).childNodes]);
  }
}

export class Reasoning {
  #body = element("p");
  node = element("details.reasoning", {}, element("summary", {}, "Reasoning"), this.#body);

  constructor(text = "") {
    this.add(text);
  }

  add(text) {
    this.#body.append(text);
  }
}
