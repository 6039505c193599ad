// Building the page. A string given to these is always text, and never markup.

const title = { heading: "", waiting: "" };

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

export const note = (...children) => element("p.note", {}, ...children);
export const actions = (...children) => element("div.actions", {}, ...children);

/** The second click of a double-click does nothing, since another button may be there by then. */
export function button(label, act, style = "") {
  return element(`button${style}`, { type: "button", onclick: ({ detail }) => detail > 1 || act() }, label);
}

/** The server's advice, with each `command` in it set as code. */
export function advice(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export const href = (view, id) => `#/${new URLSearchParams({ [view]: id })}`;

/** An ephemeral turn is in no conversation, and so has a page of its own. */
export const turnHref = (turn) => (turn.ephemeral ? href("turn", turn.id) : href("conversation", turn.conversation_id));

export function temporalLink(turn) {
  const href = turn?.temporal_ui_url;
  return href && element("a.outside", { href, target: "_blank", rel: "noreferrer" }, "Temporal UI");
}

export function setHeading(heading, ...links) {
  setText(byId("title"), heading);
  morph(byId("links"), links.filter(Boolean));
  setTitle({ heading });
}

export function setTitle(parts) {
  const { heading, waiting } = Object.assign(title, parts);
  document.title = `${waiting && `(${waiting}) `}${heading} · perdure`;
}

export function emptyState(title, ...children) {
  return element("div.empty", {}, element("h2", {}, title), ...children);
}

/** A screen reader says an alert again each time that it is written, so the same text is not. */
export function setText(node, text) {
  morph(node, text ? [new Text(text)] : []);
}

/** Give `parent` these children by the fewest changes, so that the selection and the focus stay. */
export function morph(parent, children) {
  children.forEach((wanted, index) => {
    const node = parent.childNodes[index];
    if (!node) parent.append(wanted);
    else if (node.isEqualNode(wanted)) return;
    else if (node instanceof Text && wanted instanceof Text) {
      const kept = wanted.data.startsWith(node.data) ? node.length : 0;
      node.replaceData(kept, node.length, wanted.data.slice(kept));
    } else if (node.cloneNode().isEqualNode(wanted.cloneNode())) morph(node, [...wanted.childNodes]);
    else node.replaceWith(wanted);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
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
