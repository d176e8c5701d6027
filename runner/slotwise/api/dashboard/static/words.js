// How the page words the server's codes and numbers.
"use strict";

// For each reason in waits.py: what is waited for, and what that means.
const WAITS = {
  slot: ["for a slot", "Every slot runs a sequence. --slots sets how many there are."],
  cells: ["for cells", "The next one does not fit beside the running answers and their room to grow. --kv-tokens sets the pool."],
  prefill: ["for the prompts ahead", "Earlier prompts are being computed. Starting more would only hold cells."],
  prefix: ["for a shared prefix", "Another request is computing it now, so that it is computed once."],
  intake: ["in intake", "The runner renders and tokenizes prompts one at a time."],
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
