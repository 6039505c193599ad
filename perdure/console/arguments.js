// A tool call's arguments for a person: on one line, whole, or to edit.

import { Problem, parse } from "./api.js";
import { element } from "./dom.js";
import { diff, line, splitLines, visible } from "./lines.js";

const MAIN = ["command", "task", "pattern", "path"];

/** `text` is the JSON that the model wrote, which need not be valid. */
export function parseArguments(text) {
  try {
    const given = parse(text);
    return given?.constructor === Object ? given : { arguments: given };
  } catch {
    return { arguments: text };
  }
}

export function gist(given) {
  const main = MAIN.map((name) => given[name]).find((value) => typeof value === "string");
  return visible((main ?? pairs(given).join(", ")).slice(0, 300));
}

/** Nothing is cut or left out: whoever approves a call answers for all of it. `overwrite` is the server's, if any. */
export function wholeArguments(tool, given, overwrite) {
  const has = (...names) => names.every((name) => typeof given[name] === "string");
  const rest = (...shown) => pairs(given, shown, 2).map((pair) => element("span.pair", {}, visible(pair)));
  const signed = (sign, text) => splitLines(text).map((each) => line(sign, each));
  const path = () =>
    element("span.path", {}, visible(/^[^\s"]+$/.test(given.path) ? given.path : JSON.stringify(given.path)));
  let parts = rest();
  if (tool === "shell" && has("command")) {
    parts = [...splitLines(given.command).map((each, index) => line(index ? ">" : "$", each)), ...rest("command")];
  } else if (tool === "edit_file" && has("path", "old", "new")) {
    const change = [...signed("-", given.old), ...signed("+", given.new)];
    parts = [path(), ...change, caution(aboutEdit(given)), ...rest("path", "old", "new")];
  } else if (tool === "write_file" && has("path", "content")) {
    const change = overwrite?.lines ? diff(overwrite.lines) : signed("+", given.content);
    parts = [path(), ...change, caution(aboutWrite(given, overwrite)), ...rest("path", "content")];
  }
  if (parts.length === 0) return null;
  const node = element("pre.arguments");
  for (const part of parts) if (part) node.append(part);
  return node;
}

/** A field for each argument: a string as it is, and anything else as JSON. */
export function editor(given) {
  const fields = Object.entries(given).map(([name, value]) => {
    const isText = typeof value === "string";
    const box = element("textarea", { value: isText ? value : JSON.stringify(value, null, 2), spellcheck: false });
    box.rows = Math.min(box.value.split("\n").length, 16);
    const first = box.value; // a textarea changes line endings, so an untouched field gives what it was given
    const read = () => [name, box.value === first ? value : isText ? box.value : json(name, box.value)];
    return { node: element("label", {}, name, box), read };
  });
  const node = element("div.editor", {}, ...fields.map(({ node }) => node));
  return { node, read: () => Object.fromEntries(fields.map(({ read }) => read())) };
}

function json(name, text) {
  try {
    return parse(text);
  } catch {
    throw new Problem(422, `${name} must be JSON, such as 5, true, null or "text".`);
  }
}

function aboutEdit({ old, new: now }) {
  if (!now || old.endsWith("\n") === now.endsWith("\n")) return "";
  return old.endsWith("\n") ? "The last line break goes, so the next line joins this one." : "A line break is added.";
}

function aboutWrite({ content }, overwrite) {
  return [overwrite?.is_new && "This is a new file.", overwrite?.message, !content && "The file will be empty."]
    .filter(Boolean)
    .join(" ");
}

const caution = (text) => text && element("span.caution", {}, text);

function pairs(given, shown = [], indent = 0) {
  const entries = Object.entries(given).filter(([name]) => !shown.includes(name));
  return entries.map(([name, value]) => `${name}: ${JSON.stringify(value, null, indent)}`);
}
