// The button that is Send or Stop. It changes under the pointer, so a press must do what was meant by it.

import { byId } from "./dom.js";

const REACTION_MS = 600; // for this long after a reply ends, a press was aimed at Stop
const DOUBLE_TAP_MS = 350;

const button = byId("send");

let isStop = false;
let endedAt = -Infinity;
let pressedAt = -Infinity;
let press = null; // what was so when the pointer went down

export function watchSendButton({ send, stop }) {
  byId("workspace").addEventListener("click", dropSecondClick, { capture: true });
  // Somebody who has changed the text or a setting since has seen the reply end.
  document.addEventListener("input", () => (endedAt = -Infinity));
  button.onpointerdown = ({ pointerType }) => {
    // Not every browser counts taps as it counts clicks.
    const isSecondTap = pointerType === "touch" && performance.now() - pressedAt < DOUBLE_TAP_MS;
    press = { meansStop: meansStop(), isSecondTap };
    pressedAt = performance.now();
  };
  button.onclick = (event) => {
    const pointer = event.detail ? press : null; // a click that a key made has no count
    if (pointer?.isSecondTap) return;
    if (pointer?.meansStop || meansStop()) stop();
    else send();
  };
}

export function showRunning(isRunning) {
  isStop = isRunning;
  button.textContent = isRunning ? "Stop" : "Send";
  if (!isRunning) endedAt = performance.now();
}

const meansStop = () => isStop || performance.now() - endedAt < REACTION_MS;

// The second click of a double click lands on whichever button the first one brought under the pointer.
function dropSecondClick(event) {
  if (event.detail > 1 && event.target.closest("button")) event.stopPropagation();
}
