// Keeping the page fresh. Each poll runs by itself, so one that hangs holds up no other.

import { asProblem } from "./api.js";
import { byId, setText } from "./dom.js";
import { sleep } from "./time.js";

const warnings = { server: "", worker: "" };

/** Call `refresh` every few seconds, and at once after any change. Gives a function that also hurries it. */
export function poll(refresh, signal) {
  let hurried = Promise.withResolvers();
  const hurry = () => hurried.resolve();
  addEventListener("changed", hurry, { signal });
  document.addEventListener("visibilitychange", hurry, { signal });
  (async () => {
    while (!signal?.aborted) {
      const problem = await refresh().then(() => null, asProblem);
      warn("server", problem && `${problem.status ? problem.message : "The server cannot be reached."} Trying again…`);
      await Promise.race([hurried.promise, sleep(problem ? 1 : document.hidden ? 15 : 3)]);
      hurried = Promise.withResolvers();
    }
  })();
  return hurry;
}

export function warn(about, text) {
  warnings[about] = text;
  setText(byId("banner"), warnings.server || warnings.worker || "");
}
