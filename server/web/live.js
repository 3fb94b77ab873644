// The live panel: throughput, the queue and the map of KV pages.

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

const rates = Array(SAMPLES).fill(0);
let recent = [];

export function drawLive(stats) {
  const { requests, tokens, pages } = stats;
  drawThroughput(stats);
  drawMap(pages);
  write("running", count(requests.running));
  write("waiting", count(requests.waiting));
  for (const state of Object.values(STATES)) write(`pages-${state}`, count(pages[state]));
  write("saved-cache", share(tokens.cached, tokens.prompt));
  write("saved-drafts", share(tokens.accepted, tokens.drafted));
}

const write = (id, text) => setText(byId(id), text);

const share = (part, whole) => (whole ? `${count((100 * part) / whole)}%` : "–");

function drawThroughput({ clock, tokens: { generated } }) {
  // A counter that has gone back means that the server has restarted.
  recent = recent.filter((old) => clock - old.clock < LONGEST_GAP_SECONDS && old.generated <= generated);
  const [since] = recent;
  rates.shift();
  rates.push(since?.clock < clock ? (generated - since.generated) / (clock - since.clock) : 0);
  recent = [...recent, { clock, generated }].slice(-SMOOTHING);

  const peak = Math.max(...rates);
  const points = rates.map((each, at) => `${(100 * at) / (SAMPLES - 1)},${29 - (27 * each) / (peak || 1)}`);
  write("rate", rate(rates.at(-1)));
  write("peak", peak ? `peak ${rate(peak)}` : "");
  byId("rate-line").setAttribute("points", points.join(" "));
  byId("rate-area").setAttribute("points", `0,30 ${points.join(" ")} 100,30`);
}

function drawMap({ map, total, pages_per_cell: perCell, tokens_per_page: perPage }) {
  const grid = GRIDS.find(({ cells }) => cells >= map.length) ?? GRIDS.at(-1);
  const [node, cells] = [byId("map"), Math.min(grid.cells, Math.ceil(total / perCell))];
  if (node.children.length !== cells) {
    node.replaceChildren(...Array.from({ length: cells }, () => element("i")));
  }
  node.style.setProperty("--columns", grid.columns);
  [...node.children].forEach((cell, at) => (cell.className = STATES[map[at] ?? "."]));

  const extent = cells * perCell < total ? `First ${count(cells * perCell)} of` : "All";
  const scale = perCell > 1 ? ` A square is the busiest of ${count(perCell)}.` : "";
  write("map-caption", `${extent} ${counted(total, "page")}, ${perPage} tokens each.${scale}`);
}
