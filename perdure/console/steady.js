// A click must land on what the person read. So nothing moves under the pointer, and what does is not clickable yet.

const SETTLE_MS = 600;
const pointer = { x: NaN, y: NaN };

addEventListener("pointermove", ({ clientX, clientY }) => Object.assign(pointer, { x: clientX, y: clientY }));
addEventListener("pointerover", ({ target, clientX, clientY, pointerType }) => {
  const hasSlidUnder = pointerType === "mouse" && clientX === pointer.x && clientY === pointer.y;
  const prompt = hasSlidUnder && target.closest("button")?.closest(".prompt");
  if (prompt && !prompt.matches(":focus-within")) settle(prompt);
});

export function settle(prompt) {
  const disable = (disabled) => prompt.querySelectorAll("button").forEach((button) => (button.disabled = disabled));
  disable(true);
  clearTimeout(prompt.settling); // one that moves again waits again
  prompt.settling = setTimeout(disable, SETTLE_MS, false);
  return prompt;
}

/** A list that grows only at its end. While the pointer is over it, what has gone keeps its place, dimmed. */
export class SteadyList {
  #nodes = new Map();

  constructor(node) {
    this.node = node;
    node.onpointerleave = ({ pointerType }) => pointerType === "mouse" && this.#sweep();
  }

  /** Each item has a `key`, and a function `draw` that gives its node. */
  show(items) {
    const keys = new Set(items.map(({ key }) => key));
    // A chat's last prompt need not stay once this person has answered it.
    const [lastKey, last] = [...this.#nodes].at(-1) ?? [];
    if (last?.wasUsed && !keys.has(lastKey) && this.#nodes.delete(lastKey)) last.remove();
    for (const { key, draw } of items) {
      if (!this.#nodes.has(key)) this.#nodes.set(key, this.node.appendChild(draw()));
    }
    for (const [key, node] of this.#nodes) node.inert = !keys.has(key);
    if (!this.node.matches(":hover")) this.#sweep();
  }

  #sweep() {
    const gone = [...this.#nodes].filter(([, node]) => node.inert);
    for (const [key, node] of gone) {
      this.#nodes.delete(key);
      node.remove();
    }
    // A finger has no pointer to wait for, and may already be on its way.
    if (gone.length > 0) this.node.querySelectorAll(".prompt").forEach(settle);
  }
}
