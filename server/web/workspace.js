// The middle of the page: the choice of mode, the conversation, and the box that the user types in.

import { closeAlternatives, watchTokens } from "./alternatives.js";
import { showCode } from "./code-dialog.js";
import { Conversation } from "./conversation.js";
import { byId, element, setNotice } from "./dom.js";
import { markInvalid, showSettings } from "./settings.js";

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
const FOLLOWING_PX = 4; // a reader further than this from the end is left where they are

const [draft, scroller, problem, sendButton] = ["draft", "scroller", "problem", "send"].map(byId);
const regenerate = () => send(conversation.last.text, true);
const extend = () => send(conversation.last.text + conversation.last.reply.text, true);
const conversations = {
  chat: new Conversation("chat", change, { Regenerate: regenerate }),
  completion: new Conversation("completion", change, { Regenerate: regenerate, Continue: extend }),
};

let model = null;
let conversation = null;
let running = null; // the AbortController of the reply that is being written

export function startWorkspace() {
  watchTokens();
  byId("modes").onchange = (event) => setMode(event.target.value);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (running) running.abort();
    else sendDraft();
  };
  byId("clear").onclick = () => {
    conversation.clear();
    report(null);
    draft.focus();
  };
  byId("show-code").onclick = showDraftAsCode;
  byId("shade").onchange = showShading;
  draft.oninput = () => change(fitDraft);
  draft.onkeydown = onDraftKey;
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing || byId("code").open) return;
    if (!closeAlternatives()) running?.abort();
  });
  showShading();
}

// For the first model, and for any other that the server comes back with.
export function setModel(served) {
  model = served;
  for (const radio of byId("modes").querySelectorAll("input")) {
    radio.disabled = !model.tasks.includes(radio.value);
    radio.parentNode.title = radio.disabled ? "This model has no chat template." : "";
  }
  setMode(model.tasks.includes(conversation?.mode) ? conversation.mode : model.tasks[0]);
}

export function focusDraft() {
  if (!isTouch()) draft.focus(); // a keyboard that pops up would hide the reply
}

const isTouch = () => matchMedia("(pointer: coarse)").matches;

function setMode(mode) {
  if (conversation) conversation.draft = draft.value;
  conversation = conversations[mode];
  const { label, title, text, examples } = WORDS[mode];
  byId("modes").querySelector(`[value=${mode}]`).checked = true;
  byId("welcome-title").textContent = title;
  byId("welcome-text").textContent = text;
  byId("examples").replaceChildren(...examples.map(exampleButton));
  byId("transcript").replaceChildren(conversation.node);
  Object.assign(draft, { value: conversation.draft, placeholder: label, ariaLabel: label });
  showSettings(mode, model.defaults);
  report(null);
  change(fitDraft);
}

function exampleButton(words) {
  const onclick = () => {
    if (conversation.mode === "completion") draft.value ||= words;
    send(words);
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
  if (!running) sendDraft();
}

async function sendDraft() {
  const [text, sender] = [draft.value, conversation];
  if (!text.trim()) return draft.focus();
  if (sender.mode === "completion") return send(text); // the prompt stays, to be edited and tried again
  draft.value = "";
  change(fitDraft);
  if (await send(text)) return;
  const restored = (typedSince) => (typedSince ? `${text}\n${typedSince}` : text);
  if (sender === conversation) draft.value = restored(draft.value);
  else sender.draft = restored(sender.draft);
  change(fitDraft);
}

// Says whether the text became a turn.
async function send(text, replacesLast = false) {
  if (running) return false;
  report(null);
  setRunning(new AbortController());
  focusDraft(); // the button that was pressed may be about to go
  scroller.scrollTop = scroller.scrollHeight;
  try {
    await conversation.send(model, text, replacesLast, running.signal);
    return true;
  } catch (error) {
    if (!running.signal.aborted) report(error);
    return false;
  } finally {
    setRunning(null);
  }
}

function showDraftAsCode() {
  const repeats = !draft.value && Boolean(conversation.last);
  const text = repeats ? conversation.last.text : draft.value || WORDS[conversation.mode].examples[0];
  try {
    showCode(conversation.request(model, text, repeats));
  } catch (error) {
    report(error);
  }
}

function setRunning(controller) {
  running = controller;
  sendButton.textContent = running ? "Stop" : "Send";
  byId("modes").inert = byId("clear").disabled = Boolean(running);
}

function report(error) {
  const isFull = error?.code === "context_length_exceeded" && conversation.mode === "chat";
  const hint = isFull && conversation.last ? " Or clear the conversation." : "";
  change(() => setNotice(problem, error ? error.message + hint : ""));
  markInvalid(error?.param);
}

function showShading() {
  byId("workspace").classList.toggle("shaded", byId("shade").checked);
}

function fitDraft() {
  draft.style.height = "auto";
  if (draft.value) draft.style.height = `${draft.scrollHeight}px`;
}

function change(alter) {
  const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING_PX;
  alter();
  byId("welcome").hidden = Boolean(conversation.last);
  if (isFollowing && conversation.last) scroller.scrollTop = scroller.scrollHeight;
}
