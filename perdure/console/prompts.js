// What a turn asks of a person, the same in the chat and in the inbox.

import { post, turnPath } from "./api.js";
import { wholeArguments } from "./arguments.js";
import { attempt } from "./attempt.js";
import { advice, element } from "./dom.js";
import { when } from "./time.js";

const PAUSES = {
  shutdown: "Paused on request",
  provider: "Paused: the model's provider is not answering",
  auth: "Paused: the provider refused the key",
  quota: "Paused: the quota is used up",
  model: "Paused: the provider does not serve this model",
  unknown_outcome: "Paused: the outcome of a call is unknown",
  compaction: "Paused: the conversation could not be compacted",
};

const FAILURES = {
  limit: "The turn reached a limit",
  no_output: "The model gave no answer",
  failed: "The turn failed",
};

export function approvalPrompt(turnId, { id, tool, arguments: given, operator }) {
  const answer = (body) => attempt(form, () => post(`${turnPath(turnId)}/approvals/${encodeURIComponent(id)}`, body));
  const reason = element("input", { placeholder: "Why not? (optional)", ariaLabel: "Reason to deny", maxLength: 4096 });
  const always = button("Always in this turn", () => answer({ approved: true, always: true }));
  always.title = `Approve every ${tool} call for the rest of this turn`;
  const form = prompt(
    "waiting",
    `${tool} needs ${operator ? "an operator's" : "your"} approval`,
    wholeArguments(tool, given),
    actions(
      button("Approve", () => answer({ approved: true }), ".primary"),
      always,
      element("span.deny", {}, reason, element("button", {}, "Deny")),
    ),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    answer({ approved: false, reason: reason.value.trim() || null });
  };
  return form;
}

export function pausePrompt(turnId, { reason, error, retryAt }) {
  const act = (verb) => () => attempt(form, () => post(`${turnPath(turnId)}/${verb}`));
  const resumes = reason === "shutdown" || reason === "unknown_outcome";
  const form = prompt(
    "waiting",
    PAUSES[reason],
    error && element("p", {}, ...advice(error)),
    actions(
      resumes ? button("Resume", act("resume"), ".primary") : button("Retry", act("retry"), ".primary"),
      button("Stop turn", act("stop")),
      retryAt && element("span.note", {}, `It tries again by itself at ${when(retryAt)}.`),
    ),
  );
  return form;
}

/** How an ended turn ended, unless it simply completed. */
export function ending({ id, end_reason, error }) {
  if (end_reason === "completed") return null;
  if (end_reason === "stopped") return element("p.note", {}, "Stopped. The work so far is kept.");
  const retry = button("Retry", () => attempt(form, () => post(`${turnPath(id)}/retry`)), ".primary");
  const form = prompt("failed", FAILURES[end_reason], error && element("p", {}, ...advice(error)), actions(retry));
  return form;
}

function prompt(tone, title, ...children) {
  return element(`form.prompt.${tone}`, { ariaLabel: title }, element("h3", {}, title), ...children);
}

function actions(...children) {
  return element("div.actions", {}, ...children);
}

function button(label, onclick, style = "") {
  return element(`button${style}`, { type: "button", onclick }, label);
}
