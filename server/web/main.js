// Starts the page, polls the server, and shows what fits its answer: the key form, the workspace or neither.

import { getStats, hasKey, setKey } from "./api.js";
import { endCrowdOutage, runCrowd } from "./crowd.js";
import { byId, element, setNotice, setText } from "./dom.js";
import { count } from "./format.js";
import { drawLive } from "./live.js";
import { choose, chosenModel, drawPicker, watchPicker } from "./model-picker.js";
import { startSettings } from "./settings.js";
import { curl } from "./snippets.js";
import { codeBlock } from "./text-view.js";
import { endOutage, focusDraft, setModel, startWorkspace } from "./workspace.js";

const POLL_MS = 500;
const RETRY_MS = 2000;
const ENCODERS = {
  embed: {
    purpose: "It turns texts into vectors, for search and clustering.",
    route: "v1/embeddings",
    body: { input: ["one text", "another"] },
  },
  rerank: {
    purpose: "It ranks documents by how well they answer a query.",
    route: "v1/rerank",
    body: { query: "What is a quarto?", documents: ["A size of book.", "A fruit."] },
  },
  classify: { purpose: "It gives a text a label.", route: "classify", body: { input: "I loved it." } },
};

let shownModel = "";
let timer = 0;
let isPolling = false;

async function poll() {
  clearTimeout(timer);
  if (isPolling || (document.hidden && shownModel)) return;
  isPolling = true;
  const asked = chosenModel();
  try {
    const stats = await getStats(asked);
    if (asked !== chosenModel()) return pollAgain();
    showModel(stats.model, Boolean(stats.memory));
    drawPicker(stats);
    drawLive(stats);
    if (!stats.fault) {
      endOutage(!byId("connection").hidden);
      endCrowdOutage();
    }
    showFault(stats.fault ?? "");
    timer = setTimeout(poll, POLL_MS);
  } catch (error) {
    if (error.status === 401) return askForKey(error);
    if (asked && error.param === "model") {
      choose(null); // the server no longer has it
      return pollAgain();
    }
    showFault(`${error.message} Trying again…`);
    if (!document.hidden) timer = setTimeout(poll, RETRY_MS);
  } finally {
    isPolling = false;
  }
}

function pollAgain() {
  timer = setTimeout(poll);
}

function showFault(message) {
  setNotice(byId("connection"), message);
  byId("live").classList.toggle("stale", Boolean(message));
}

function showView(view) {
  for (const id of ["key-form", "encoder", "workspace"]) byId(id).hidden = id !== view;
  byId("settings").hidden = byId("crowd-section").hidden = view !== "workspace";
  byId("live").hidden = view === "key-form";
  for (const button of panelButtons()) button.hidden = byId(panelOf(button)).hidden;
  if (byId(document.body.dataset.panel)?.hidden) openPanel("");
}

function showModel(model, hasSeveral) {
  const backend = model.backend ?? "loaded at its first request";
  const info = [model.weight_type, `${count(model.context)}-token context`, backend];
  setText(byId("model-info"), info.join(" · "));
  // Loading and unloading change the back end alone, and must not disturb the workspace.
  const identity = JSON.stringify({ ...model, backend: null });
  if (shownModel === identity) return;
  shownModel = identity;
  document.title = `${model.id} · Octavo`;
  Object.assign(byId("model-name"), { textContent: model.id.split("/").at(-1), title: model.id });
  byId("crowd").onclick = () => runCrowd(model);

  const encoder = ENCODERS[model.tasks[0]];
  showView(encoder ? "encoder" : "workspace");
  if (encoder) {
    byId("encoder-purpose").textContent = `${encoder.purpose} Try it from a terminal:`;
    const body = hasSeveral ? { model: model.id, ...encoder.body } : encoder.body;
    byId("encoder-example").replaceChildren(codeBlock("sh", element("code", {}, curl({ ...encoder, body }))));
  } else {
    setModel(model);
    focusDraft();
  }
}

// Polling rests until there is a key to try, so that the server's log does not fill with refusals.
function askForKey(error) {
  if (hasKey()) setNotice(byId("key-error"), error.message);
  setKey(null);
  shownModel = "";
  showFault("");
  showView("key-form");
  byId("key").focus();
}

const panelButtons = () => document.querySelectorAll("nav button");

const panelOf = (button) => button.getAttribute("aria-controls");

// A wide window shows both panels whatever this says.
function openPanel(panel) {
  document.body.dataset.panel = panel;
  for (const button of panelButtons()) button.ariaExpanded = String(panelOf(button) === panel);
}

for (const button of panelButtons()) {
  button.onclick = () => openPanel(button.ariaExpanded === "true" ? "" : panelOf(button));
}
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  setNotice(byId("key-error"), "");
  poll();
};
document.addEventListener("visibilitychange", () => byId("key-form").hidden && poll());
const roomForPanel = matchMedia("(min-width: 48rem)");
// A phone on its side is wide enough for a panel, but its reply needs the room. The height is not watched,
// since a keyboard changes it.
const isTall = () => matchMedia("(min-height: 30rem)").matches;
roomForPanel.onchange = () => openPanel(roomForPanel.matches && isTall() ? "live" : "");
roomForPanel.onchange();
startSettings();
startWorkspace();
watchPicker(poll);
poll();
