// Text that a person has to judge exactly: each real line has a sign, and no character is invisible.

import { element } from "./dom.js";

const KINDS = { "+": "ins", "-": "del", "@": "span.hunk" };
const INVISIBLE = /(?![\n\t ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;

export const splitLines = (text) => text.match(/[^\n]*\n|[^\n]+/g) ?? [];

/** A line that wraps has its sign only once, and one that really ends shows its break. */
export function line(sign, text) {
  const [, body, blanks, end] = text.match(/^(.*[^ \t\r\n]|)([ \t]*)(.*)$/s);
  const marks = blanks.replaceAll(" ", "·").replaceAll("\t", "→") + end.replaceAll("\r", "␍").replace("\n", "↵");
  const content = element("span", {}, visible(body), marks && element("span.marks", {}, marks));
  return element(`${KINDS[sign] ?? "span"}.line`, {}, element("span.sign", {}, `${sign} `), content);
}

/** Each of `lines` begins with its sign, as in a patch. */
export const diff = (lines) => lines.map((each) => line(each[0], each.slice(1)));

/** A control character could hide or reorder part of a command. */
export function visible(text) {
  return text.replace(INVISIBLE, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
}
