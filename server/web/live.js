// The live panel: throughput, the queue and a map of each kind of cache.

import { byId, element, setText } from "./dom.js";
import { count, counted, rate } from "./format.js";

const SAMPLES = 60;
const SMOOTHING = 2; // polls that a rate is taken over, since one may hold only a few steps
const LONGEST_GAP_SECONDS = 5; // an average over a longer one, as when the tab was hidden, says nothing
const STATES = { ".": "free", c: "cached", u: "used", s: "shared" };
// The map has the first of these grids that is large enough, so that a few pages are drawn large.
const GRIDS = [
  { columns: 16, cells: 128 },
  { columns: 24, cells: 288 },
  { columns: 32, cells: 512 },
];

const KINDS = {
  full: { unit: "page", title: "Full attention" },
  window: { unit: "page", title: "Sliding window" },
  recurrent: { unit: "state", title: "Recurrent state" },
};

const rates = Array(SAMPLES).fill(0);
let recent = [];

export function drawLive(stats) {
  const { requests, tokens, caches } = stats;
  drawThroughput(stats);
  drawMaps(caches);
  write("running", count(requests.running));
  write("waiting", count(requests.waiting));
  for (const state of Object.values(STATES)) {
    write(`pages-${state}`, caches.map((cache) => count(cache[state])).join(" / ") || "–");
  }
  write("saved-cache", share(tokens.cached, tokens.prompt));
  write("saved-drafts", share(tokens.accepted, tokens.drafted));
}

const write = (id, text) => setText(byId(id), text);

const share = (part, whole) => (whole ? `${count((100 * part) / whole)}%` : "–");

function drawThroughput({ clock, model: { id }, tokens: { generated } }) {
  recent = recent.filter((old) => old.id === id);
  // A counter that has gone back means that the server has restarted.
  recent = recent.filter((old) => clock - old.clock < LONGEST_GAP_SECONDS && old.generated <= generated);
  const [since] = recent;
  rates.shift();
  rates.push(since?.clock < clock ? (generated - since.generated) / (clock - since.clock) : 0);
  recent = [...recent, { id, clock, generated }].slice(-SMOOTHING);

  const peak = Math.max(...rates);
  const points = rates.map((each, at) => `${(100 * at) / (SAMPLES - 1)},${29 - (27 * each) / (peak || 1)}`);
  write("rate", rate(rates.at(-1)));
  write("peak", peak ? `peak ${rate(peak)}` : "");
  byId("rate-line").setAttribute("points", points.join(" "));
  byId("rate-area").setAttribute("points", `0,30 ${points.join(" ")} 100,30`);
}

function drawMaps(caches) {
  const node = byId("map");
  if (node.children.length !== caches.length) {
    node.replaceChildren(...caches.map(() => byId("map-template").content.firstElementChild.cloneNode(true)));
  }
  caches.forEach((cache, at) => drawMap(node.children[at], cache, caches.length > 1));
}

function drawMap(figure, { kind, map, total, pages_per_cell: perCell, tokens_per_page: perPage }, several) {
  const [node, caption] = figure.children;
  const grid = GRIDS.find(({ cells }) => cells >= map.length) ?? GRIDS.at(-1);
  // Several maps must fit where one does, so each has only the rows that it fills.
  const rows = Math.max(1, Math.ceil(map.length / grid.columns));
  const cells = Math.min(several ? rows * grid.columns : grid.cells, Math.max(map.length, Math.ceil(total / perCell)));
  if (node.children.length !== cells) {
    node.replaceChildren(...Array.from({ length: cells }, () => element("i")));
  }
  node.style.setProperty("--columns", grid.columns);
  [...node.children].forEach((cell, at) => (cell.className = STATES[map[at] ?? "."]));

  const { unit, title } = KINDS[kind];
  const name = several || kind !== "full" ? `${title}. ` : "";
  const extent = cells * perCell < total ? `First ${count(cells * perCell)} of` : "All";
  const size = unit === "page" ? `, ${perPage} tokens each` : "";
  const scale = perCell > 1 ? ` A square is the busiest of ${count(perCell)}.` : "";
  setText(caption, `${name}${extent} ${counted(total, unit)}${size}.${scale}`);
}
