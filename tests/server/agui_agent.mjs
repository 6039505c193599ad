// The official AG-UI client, driven by lines of JSON: each line in is one run, and each line out is how it went.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const { URL: url, TOKEN: token } = process.env;
const headers = { Authorization: `Bearer ${token}` };
let agent, warnings;
console.warn = (...words) => warnings.push(words.join(" "));

for await (const line of createInterface({ input: process.stdin })) {
  const { open, agent: name, say, result, at, ...parameters } = JSON.parse(line);
  if (open) agent = new HttpAgent({ url: `${url}/ag-ui${name ? `?agent=${name}` : ""}`, headers, ...open });
  if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
  if (result) agent.addMessage({ id: crypto.randomUUID(), role: "tool", ...result });
  const events = [];
  let error, acted;
  warnings = [];

  // `at: {delta, do}` presses the stop button, or drops the connection, when that text arrives.
  const onEvent = ({ event }) => {
    events.push(event);
    if (!at || !event.delta?.endsWith(at.delta)) return;
    if (at.do === "drop") setTimeout(() => agent.abortRun());
    else acted = fetch(`${url}/v1/turns/${events[0].metadata.turnId}/stop`, { method: "POST", headers });
  };
  await agent.runAgent(parameters, { onEvent }).catch((thrown) => (error = thrown.message));
  await acted;
  console.log(JSON.stringify({ events, error, warnings, messages: agent.messages, interrupts: agent.pendingInterrupts }));
}
