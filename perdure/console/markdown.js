// Markdown from a model. HTML in it stays text, and an image becomes a link that nothing follows unasked.

import DOMPurify from "./vendor/dompurify.js";
import { Marked } from "./vendor/marked.js";

const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image({ href, text }) {
      return this.link({ href, text, tokens: [{ type: "text", text: `[image: ${text || href}]` }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const TAGS = "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["href", "align", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  RETURN_DOM_FRAGMENT: true,
};

export function markdown(text) {
  const fragment = DOMPurify.sanitize(marked.parse(text), ALLOWED);
  for (const link of fragment.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noreferrer", title: link.href });
  }
  return fragment;
}
