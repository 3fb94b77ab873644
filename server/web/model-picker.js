// The choice of model, on a server that has several. Choosing loads nothing: the next request does.

import { getModels } from "./api.js";
import { byId, element } from "./dom.js";
import { recall, remember } from "./storage.js";

const RELIST_MS = 10_000; // a model may be pulled at any time
const GROUPS = {
  chat: "Chat",
  completion: "Completion",
  embed: "Embeddings",
  rerank: "Reranking",
  classify: "Classification",
  unread: "Other", // the server has yet to learn what they can do
};

const picker = byId("model-picker");
let chosen = recall("model");
let listed = "";
let listedAt = -Infinity;

// Returns null while the choice is left to the server.
export const chosenModel = () => chosen;

export function choose(name) {
  chosen = name;
  remember("model", name);
}

export function watchPicker(onChosen) {
  picker.onchange = () => {
    choose(picker.value);
    onChosen();
  };
}

export function drawPicker({ model, memory }) {
  const hasSeveral = Boolean(memory);
  byId("model-name").hidden = hasSeveral;
  picker.hidden = !hasSeveral;
  if (!hasSeveral) return;
  if (!chosen) choose(model.id); // or the server might pick another in mid-conversation
  if (![...picker.options].some(({ value }) => value === chosen)) picker.append(optionOf(model));
  if (picker.value !== chosen) picker.value = chosen;
  if (performance.now() > listedAt + RELIST_MS) relist();
}

const shortName = (id) => id.split("/").at(-1);

// The owner is left out, as a narrow menu would show little else, unless it alone tells two models apart.
function optionOf({ id }, models = []) {
  const isShared = models.some((other) => other.id !== id && shortName(other.id) === shortName(id));
  return element("option", { value: id, title: id }, isShared ? id : shortName(id));
}

async function relist() {
  listedAt = performance.now();
  const models = await getModels().catch(() => null); // polling reports an outage
  const listing = JSON.stringify(models?.map(({ id, tasks }) => [id, tasks]));
  if (!models || listing === listed) return; // an open menu would close
  listed = listing;
  const groups = Object.entries(GROUPS).map(([task, label]) => {
    const own = models.filter(({ tasks }) => (tasks[0] ?? "unread") === task);
    return element("optgroup", { label }, ...own.map((model) => optionOf(model, models)));
  });
  picker.replaceChildren(...groups.filter((group) => group.children.length));
  picker.value = chosen;
}
