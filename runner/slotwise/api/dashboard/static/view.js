// Draws a state. Data reaches the page as text alone, and nodes are kept, so a selection lasts.
"use strict";

// style.css lays these out in 64 columns, or in 32.
const SQUARES = 384;
const CHART = { width: 120, height: 30 };
const STUCK_S = 10;

const sum = (values) => values.reduce((total, value) => total + value, 0);

function write(root, selector, text) {
  const node = selector ? root.querySelector(selector) : root;
  if (node.textContent !== text) node.textContent = text;
  return node;
}

function pill(root, selector, state) {
  write(root, selector, state).dataset.state = state;
}

// Gives the container one copy of the template for each item.
function repeat(root, selector, template, items, fill) {
  const container = root.querySelector(selector);
  const blank = document.getElementById(template).content.firstElementChild;
  while (container.children.length > items.length) container.lastElementChild.remove();
  while (container.children.length < items.length) container.append(blank.cloneNode(true));
  items.forEach((item, index) => fill(container.children[index], item, index));
}

function show(state) {
  repeat(document, "#alarms", "alarm", alarms(state), (node, [, sentence]) => write(node, null, sentence));
  repeat(document, "#models", "model", state.models, showModel);
  document.querySelector("#no-models").hidden = state.models.length > 0;
  repeat(document, "#batches", "batch", state.batches, showBatch);
  const more = state.unlisted_batches ? `${number(state.unlisted_batches)} more are unfinished.` : "";
  write(document, "#more-batches", state.batches.length ? more : "None since the server started.");
}

function showModel(node, model) {
  const waits = Object.entries(model.waits);
  write(node, ".name", model.name);
  pill(node, ".state", model.state);
  // An embedder or a reranker makes no tokens and has no pool.
  const makesText = model.kind === "text";
  write(node, ".kind", makesText ? "" : model.kind);
  for (const part of node.querySelectorAll(".of-text")) part.hidden = !makesText;
  repeat(node, ".waits", "wait", waits, (row, [reason, count]) => {
    write(row, "strong", `${waiting(reason, count)}.`);
    write(row, "span", WAITS[reason][1]);
  });
  write(node, ".calm", waits.length ? "" : "Nothing waits.");

  const { used, limit } = model.queue;
  write(node, ".running-count", number(model.running));
  write(node, ".waiting-count", number(sum(Object.values(model.waits))));
  write(node, ".queue", `${number(used)} of ${counted(limit, "place")}`);
  write(node, ".longest", model.longest_wait_s ? `longest wait ${duration(model.longest_wait_s)}` : "");

  const { generated, computed, cached } = model.tokens_per_s;
  const rates = makesText ? generated : computed;
  write(node, ".generated", number(rates.at(-1) ?? 0));
  write(node, ".verb", makesText ? "generated" : "read");
  write(node, ".computed", `${number(computed.at(-1) ?? 0)} computed, with prompts`);
  write(node, ".reused", `${number(cached.at(-1) ?? 0)} found in the pool`);
  showChart(node.querySelector("svg"), rates);

  for (const [row, times] of [[".first-token", model.first_token], [".whole-request", model.whole_request]]) {
    write(node, `${row} .median`, duration(times?.median_s));
    write(node, `${row} .p99`, duration(times?.p99_s));
  }
  write(node, ".sampled", model.whole_request ? `last ${number(model.whole_request.count)}` : "");
  write(node, ".restarts", number(model.restarts));
  write(node, ".preemptions", counted(model.preemptions, "preemption"));

  repeat(node, ".replicas", "replica", model.replicas, (child, replica, index) =>
    showReplica(child, replica, model.replicas.length > 1 ? index + 1 : null, makesText),
  );
}

function showChart(svg, rates) {
  const { width, height } = CHART;
  const top = Math.max(1, ...rates);
  const left = width - rates.length + 1;
  const line = rates.map((rate, index) => `${left + index},${height * (1 - rate / top)}`).join(" ");
  svg.querySelector("polyline").setAttribute("points", line);
  svg.querySelector("polygon").setAttribute("points", `${left},${height} ${line} ${width},${height}`);
}

// `place` is null for a model's only replica, whose waits are the model's.
function showReplica(node, replica, place, hasPool) {
  const size = replica.pool ? `: ${number(replica.pool)} cells` : "";
  const [one, several] = hasPool ? ["Pool", "Pool of replica"] : ["Runner", "Replica"];
  write(node, ".title", (place ? `${several} ${place}` : one) + size);
  pill(node, ".state", replica.state === "ready" ? "" : replica.state);
  const waits = place ? Object.entries(replica.waits).map((wait) => waiting(...wait)) : [];
  const restarts = place && replica.restarts ? [counted(replica.restarts, "restart")] : [];
  const exit = replica.last_exit ? [`last exit: ${replica.last_exit}`] : [];
  write(node, ".notes", [...waits, ...restarts, ...exit].join(" · "));
  const stuck = `No step has ended for ${duration(replica.stuck_s)}. The runner is replaced if it has stalled.`;
  write(node, ".stuck", replica.stuck_s > STUCK_S ? stuck : "");

  node.hidden = !hasPool && !place && replica.state === "ready" && !exit.length && replica.stuck_s <= STUCK_S;
  node.querySelector(".pool").hidden = !replica.pool;
  if (!replica.pool) return;
  repeat(node, ".map", "mark", squares(replica.cells), (mark, kind) => (mark.className = kind));
  showLegend(node, ".cells", replica.cells, CELLS);
  showBar(node, replica.slots);
  showLegend(node, ".slots", replica.slots, SLOTS);
}

// The kind of each square. A kind with any cells gets one, and the largest takes up the rounding.
function squares(cells) {
  const counts = Object.values(cells);
  const shares = counts.map((count) => count && Math.max(1, Math.round((SQUARES * count) / sum(counts))));
  shares[counts.indexOf(Math.max(...counts))] += SQUARES - sum(shares);
  return Object.keys(cells).flatMap((kind, index) => Array(shares[index]).fill(kind));
}

function showLegend(root, selector, counts, labels) {
  repeat(root, selector, "entry", Object.entries(counts), (entry, [kind, count]) => {
    entry.querySelector("i").className = kind;
    write(entry, "b", number(count));
    write(entry, "span", labels[kind]);
  });
}

function showBar(root, counts) {
  const parts = Object.entries(counts).filter(([, count]) => count > 0);
  repeat(root, ".bar", "mark", parts, (mark, [kind, count]) => {
    mark.className = kind;
    mark.style.flexGrow = count;
  });
}

function showBatch(node, { id, state, rows: { total, completed, failed } }) {
  const failures = failed ? `, ${number(failed)} failed` : "";
  write(node, "code", id);
  write(node, ".standing", STANDINGS[state] ?? state);
  write(node, ".rows", `${number(completed)} of ${counted(total, "row")}${failures}`);
  showBar(node, { running: completed, failed, free: total - completed - failed });
}
