// How the page words the server's codes and numbers.
"use strict";

// For each reason in waits.py: what is waited for, and what that means.
const WAITS = {
  slot: ["for a slot", "Every slot runs a sequence. --slots sets how many there are."],
  cells: ["for cells", "The next one does not fit beside the running answers and their room to grow. --kv-tokens sets the pool."],
  prefill: ["for the prompts ahead", "Earlier prompts are being computed. Starting more would only hold cells."],
  prefix: ["for a shared prefix", "Another request is computing it now, so that it is computed once."],
  intake: ["in intake", "The runner renders and tokenizes prompts, and compiles grammars."],
  step: ["for the next step", "The runner takes in new work between steps."],
  trial: ["for a trial", "Requests that were in repeated crashes run apart, to find the one at fault."],
  restart: ["for a new runner", "The last one ended. Each request will go on from its last token."],
  load: ["for the model", "It is loading."],
  turn: ["for another model's load", "Models load one at a time."],
  room: ["for room", "Another model must finish and unload first, for want of memory or by --max-models."],
};

const CELLS = {
  shared: "shared by several sequences",
  running: "running, in one sequence",
  cached: "cached for reuse",
  free: "free",
};
const SLOTS = { running: "slots running", cached: "cached", free: "free" };

const STANDINGS = {
  queued: "waits for an earlier batch",
  paused: "paused after an error",
  elsewhere: "with another server",
  no_model: "waits for its model",
  stopped: "stopped until the next start",
};

// What needs an operator's eye, as pairs of a few words for the tab's title and a sentence.
function alarms({ failures, models, refusing }) {
  const found = failures.map(({ name, cause }) => ["failing", `${name} has failed: ${cause}. /health has the details.`]);
  for (const { name, state, replicas } of models) {
    if (state === "failing") found.push([state, `${name} is failing: its runner keeps crashing. /health has the details.`]);
    if (state === "unresponsive") found.push([state, `${name} is unresponsive. Its runner is replaced if it stays silent.`]);
    const silent = replicas.filter((replica) => replica.state === "unresponsive").length;
    if (silent && state === "ready") {
      const verb = silent === 1 ? "is" : "are";
      found.push(["unresponsive", `${silent} of the ${replicas.length} replicas of ${name} ${verb} unresponsive, and will be replaced if that lasts.`]);
    }
  }
  const full = models.filter(({ queue }) => queue.used >= queue.limit);
  for (const { name } of full) found.push(["queue full", `The queue of ${name} is full, so new requests are refused.`]);
  if (refusing && !full.length) found.push(["queue full", "Requests have just been refused for want of room."]);
  return found;
}

const number = (value) => Math.round(value).toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

function duration(seconds) {
  if (seconds === undefined) return "–";
  if (seconds < 0.9995) return `${number(seconds * 1000)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  return `${(seconds / 60).toFixed(1)} min`;
}

function waiting(reason, count) {
  return `${number(count)} ${count === 1 ? "waits" : "wait"} ${WAITS[reason][0]}`;
}
