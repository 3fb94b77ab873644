// The middle of the page: the choice of mode, the conversation, and the box that the user types in.

import { closeAlternatives, watchTokens } from "./alternatives.js";
import { attachedImages, putBackImages, setImageRefusal, takeImages, watchAttachments } from "./attachments.js";
import { showCode } from "./code-dialog.js";
import { Conversation } from "./conversation.js";
import { byId, element, setNotice } from "./dom.js";
import { keepingPlace, scrollToEnd, watchScrolling } from "./scrolling.js";
import { showRunning, watchSendButton } from "./send-button.js";
import { markInvalid, showSettings } from "./settings.js";
import { recall, remember } from "./storage.js";

const WORDS = {
  chat: {
    label: "Message",
    title: "Start a conversation",
    text: "Each turn finds those before it in the KV cache, and need not compute them again.",
    examples: ["Why is the sky blue?", "Write FizzBuzz in Python.", "What is a haiku?"],
  },
  completion: {
    label: "Text to continue",
    title: "Continue a text",
    text: "The model gets exactly what you type, with no chat template, and writes what comes next.",
    examples: ["Once upon a time", "def fibonacci(n):", "The three laws of motion are"],
  },
};

const draft = byId("draft");
const shade = byId("shade");
const conversations = {
  chat: new Conversation("chat", change, { Regenerate: regenerate }),
  completion: new Conversation("completion", change, { Regenerate: regenerate, Continue: extend }),
};

let model = null;
let conversation = null;
let running = null; // the AbortController of the reply that is being written
let reported = null; // the error that is shown above the box

export function startWorkspace() {
  watchTokens();
  watchScrolling();
  watchAttachments({ change, report });
  watchSendButton({ send: sendDraft, stop: () => running?.abort() });
  byId("modes").onchange = (event) => setMode(event.target.value);
  byId("clear").onclick = () => {
    conversation.clear();
    report(null);
    draft.focus();
  };
  byId("show-code").onclick = showDraftAsCode;
  shade.checked = recall("shade") === "true";
  shade.onchange = () => {
    remember("shade", String(shade.checked));
    change(showShading);
  };
  draft.oninput = () => setDraft(conversation, draft.value);
  draft.onclick = () => change(() => draft.classList.remove("folded"));
  draft.onkeydown = onDraftKey;
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing || byId("code").open) return;
    if (!closeAlternatives()) running?.abort();
  });
  showShading();
}

// For the first model, and for any other that is chosen or that the server comes back with.
export function setModel(served) {
  model = served;
  for (const radio of byId("modes").querySelectorAll("input")) {
    radio.disabled = !model.tasks.includes(radio.value);
    radio.parentNode.title = radio.disabled ? "This model has no chat template." : "";
  }
  const mode = conversation?.mode ?? recall("mode");
  setMode(model.tasks.includes(mode) ? mode : model.tasks[0]);
}

// Takes back the report of an outage, now that the server answers. Unless the page has shown that the
// server was away, the user still needs to know why nothing came.
export function endOutage(wasShown) {
  if (!reported?.isOutage) return;
  report(wasShown ? null : new Error("The request did not get through. Send it again."));
}

export function focusDraft() {
  if (!isTouch()) draft.focus(); // a keyboard that pops up would hide the reply
}

const isTouch = () => matchMedia("(pointer: coarse)").matches;

function setMode(mode) {
  remember("mode", mode);
  conversation = conversations[mode];
  const { label, title, text, examples } = WORDS[mode];
  byId("modes").querySelector(`[value=${mode}]`).checked = true;
  byId("welcome-title").textContent = title;
  byId("welcome-text").textContent = text;
  byId("examples").replaceChildren(...examples.map(exampleButton));
  byId("transcript").replaceChildren(conversation.node);
  Object.assign(draft, { value: conversation.draft, placeholder: label, ariaLabel: label });
  showSettings(mode, model.defaults);
  if (!model.vision) setImageRefusal("This model cannot see images.");
  else setImageRefusal(mode === "chat" ? "" : "Images go only in a chat.");
  report(null);
  change(fitDraft);
  scrollToEnd();
}

function exampleButton(words) {
  const onclick = () => {
    if (conversation.mode === "completion") setDraft(conversation, draft.value || words);
    send({ text: words });
  };
  return element("button", { type: "button", onclick }, words);
}

function onDraftKey(event) {
  // Safari ends a composition before it reports the Enter that did so, and marks that only by its code.
  const isComposing = event.isComposing || event.keyCode === 229;
  // A keyboard on a screen has no Shift+Enter, so there Enter is left to make a new line.
  const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || isTouch());
  if (event.key !== "Enter" || isComposing || !sends) return;
  event.preventDefault();
  if (!running && !event.repeat) sendDraft();
}

async function sendDraft() {
  const images = await takeImages();
  const text = draft.value;
  const sender = conversation;
  if (!text.trim() && !images.length) return draft.focus();
  if (sender.mode === "completion") return send({ text }); // the prompt stays, to be edited and tried again
  setDraft(sender, "");
  if (await send({ text, images })) return;
  setDraft(sender, sender.draft ? `${text}\n${sender.draft}` : text);
  putBackImages(images);
}

function regenerate() {
  const { text, images, earlier } = conversation.last;
  send({ text, images, earlier, replacesLast: true });
}

function extend() {
  const { text, earlier, reply } = conversation.last;
  send({ text: text + reply.text, earlier: [...earlier, reply], replacesLast: true });
}

// Says whether the text became a turn.
async function send(turn) {
  if (running) return false;
  report(null);
  setRunning(new AbortController());
  if (isTouch()) draft.blur(); // which puts the keyboard away
  focusDraft(); // the button that was pressed may be about to go
  draft.classList.add("folded"); // on a small screen, until it is touched or edited
  scrollToEnd();
  try {
    await conversation.send(model, turn, running.signal);
    return true;
  } catch (error) {
    if (!running.signal.aborted) report(error);
    return false;
  } finally {
    setRunning(null);
  }
}

function showDraftAsCode() {
  const images = attachedImages();
  const repeats = !draft.value && !images.length && Boolean(conversation.last);
  const typed = { text: draft.value || WORDS[conversation.mode].examples[0], images };
  try {
    showCode(conversation.request(model, repeats ? { ...conversation.last, replacesLast: true } : typed));
  } catch (error) {
    report(error);
  }
}

function setRunning(controller) {
  running = controller;
  showRunning(Boolean(running));
  byId("modes").inert = byId("clear").disabled = byId("model-picker").disabled = Boolean(running);
}

function report(error) {
  reported = error;
  const isFull = error?.code === "context_length_exceeded" && conversation.mode === "chat";
  const hint = isFull && conversation.last ? " Or clear the conversation." : "";
  change(() => setNotice(byId("problem"), error ? error.message + hint : ""));
  markInvalid(error?.param);
}

function showShading() {
  byId("workspace").classList.toggle("shaded", shade.checked);
}

function setDraft(owner, text) {
  owner.draft = text;
  if (owner !== conversation) return;
  if (draft.value !== text) draft.value = text; // or the caret would jump to the end
  change(fitDraft);
}

function fitDraft() {
  draft.classList.remove("folded");
  draft.style.height = "auto";
  if (draft.value) draft.style.height = `${draft.scrollHeight}px`;
}

// Runs a function that alters the conversation or the box, and brings what depends on them up to date.
function change(alter) {
  keepingPlace(() => {
    alter();
    byId("welcome").hidden = Boolean(conversation.last);
    const isTooLate = shade.checked && conversation.hasUnshadedReply;
    setNotice(byId("shade-hint"), isTooLate ? "Shading applies from the next reply." : "");
  });
}
