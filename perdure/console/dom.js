// Building the page. A string given to these is always text, and never markup.

export function byId(id) {
  return document.getElementById(id);
}

/** `element("a.link", {href}, "text", child)`. Children that are null or false are left out. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

/** The server's advice, with each `command` in it set as code. */
export function advice(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export const conversationHref = (id) => `#/${new URLSearchParams({ conversation: id })}`;

export function temporalLink(turn) {
  const href = turn.temporal_ui_url;
  return href && element("a.outside", { href, target: "_blank", rel: "noreferrer" }, "Temporal UI");
}

export function setHeading(title, ...links) {
  byId("title").textContent = title;
  byId("links").replaceChildren(...links.filter(Boolean));
  document.title = `${title} · perdure`;
}

export function emptyState(title, ...children) {
  return element("div.empty", {}, element("h2", {}, title), ...children);
}

/** Show `items` in `parent`. A node whose key is unchanged stays put, with its focus and what was typed in it. */
export function reconcile(parent, items, keyOf, make) {
  const old = new Map([...parent.children].map((node) => [node.key, node]));
  const nodes = items.map((item) => old.get(keyOf(item)) ?? Object.assign(make(item), { key: keyOf(item) }));
  for (const node of old.values()) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
}
