// A tool call's arguments for a person to read: on one line, or whole.

import { element } from "./dom.js";

const MAIN = ["command", "task", "pattern", "path"];

/** `text` is the JSON that the model wrote, which need not be valid. */
export function parseArguments(text) {
  try {
    const given = JSON.parse(text);
    return given?.constructor === Object ? given : { arguments: given };
  } catch {
    return { arguments: text };
  }
}

export function gist(given) {
  const main = MAIN.map((name) => given[name]).find((value) => typeof value === "string");
  return visible((main ?? pairs(given).join(", ")).slice(0, 300));
}

/** Nothing is cut or left out: whoever approves a call answers for all of it. */
export function wholeArguments(tool, given) {
  const has = (...names) => names.every((name) => typeof given[name] === "string");
  const rest = (...shown) => pairs(given, shown, 2).map((pair) => line("pair", pair));
  let lines = rest();
  if (tool === "shell" && has("command")) {
    lines = [line("command", given.command), ...rest("command")];
  } else if (tool === "edit_file" && has("path", "old", "new")) {
    const change = [...diff("del", given.old), ...diff("ins", given.new)];
    lines = [line("path", given.path), ...change, ...rest("path", "old", "new")];
  } else if (tool === "write_file" && has("path", "content")) {
    lines = [line("path", given.path), ...diff("ins", given.content), ...rest("path", "content")];
  }
  return lines.length > 0 && element("pre.arguments", {}, ...lines);
}

function pairs(given, shown = [], indent = 0) {
  const entries = Object.entries(given).filter(([name]) => !shown.includes(name));
  return entries.map(([name, value]) => `${name}: ${JSON.stringify(value, null, indent)}`);
}

function diff(tag, text) {
  if (!text) return [];
  const sign = tag === "ins" ? "+ " : "- ";
  return [element(tag, {}, sign + visible(text).replace(/\n$/, "").replaceAll("\n", `\n${sign}`))];
}

function line(kind, text) {
  return element(`span.${kind}`, {}, visible(text));
}

// A control character could hide or reorder part of a command.
function visible(text) {
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}
