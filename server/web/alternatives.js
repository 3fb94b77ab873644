// The card that shows what else the model might have written in a token's place.
// A reply is one tab stop, and the arrow keys move among its tokens.

import { announce, byId, element } from "./dom.js";
import { percent } from "./format.js";
import { tokensOf } from "./text-view.js";

const GAP = 8;
const [card, scroller] = [byId("alternatives"), byId("scroller")];

let current = null;
let isPinned = false; // by a click or a key, and then the mouse does not move it

export function watchTokens() {
  const tokenAt = (event) => event.target.closest(".shaded .token");
  document.addEventListener("pointerover", (event) => {
    if (event.pointerType === "mouse" && !isPinned) show(event.buttons ? null : tokenAt(event), false);
  });
  document.addEventListener("click", (event) => {
    const token = tokenAt(event);
    show((isPinned && token === current) || !getSelection().isCollapsed ? null : token, true);
  });
  scroller.addEventListener("keydown", onKey);
  scroller.addEventListener("focusout", (event) => event.target.contains(current) && show(null));
  scroller.addEventListener("scroll", place);
  addEventListener("resize", place);
}

// Says whether a card was open.
export function closeAlternatives() {
  const wasOpen = !card.hidden;
  show(null);
  return wasOpen;
}

function onKey(event) {
  if (!event.target.matches(".shaded .text") || event.shiftKey || event.altKey || event.metaKey) return;
  const nodes = [...event.target.querySelectorAll(".token")];
  const at = nodes.indexOf(current);
  // One direction for the whole reply, or the arrows would stick where two directions meet.
  const isRightToLeft = event.target.firstElementChild?.dir === "rtl";
  const [back, forward] = isRightToLeft ? ["ArrowRight", "ArrowLeft"] : ["ArrowLeft", "ArrowRight"];
  const moves = { [forward]: at + 1, [back]: at < 0 ? Infinity : at - 1, Home: 0, End: Infinity };
  if (!(event.key in moves) || !nodes.length) return;
  event.preventDefault();
  const node = nodes[Math.max(0, Math.min(nodes.length - 1, moves[event.key]))];
  node.scrollIntoView({ block: "nearest" });
  show(node, true);
  announce(card.innerText);
}

function show(node, pins) {
  current?.classList.remove("current");
  [current, isPinned] = [node, Boolean(node && pins)];
  if (node) {
    node.classList.add("current");
    const tokens = tokensOf(node);
    const title = tokens.length > 1 ? `${tokens.length} tokens wrote this` : "Likeliest tokens here";
    card.replaceChildren(element("h2", {}, title), ...tokens.map(table));
    card.classList.toggle("several", tokens.length > 1);
  }
  place();
}

function table({ name, logprob, top }) {
  const isChosen = ([other, otherLogprob]) => other === name && otherLogprob === logprob;
  const rows = (top.some(isChosen) ? top : [...top, [name, logprob]]).map((entry) => {
    const probability = Math.exp(entry[1]);
    const token = element("code", { dir: "auto" }, visible(entry[0]));
    const cells = [token, element("span", {}, percent(probability))];
    const row = element("li", { className: isChosen(entry) ? "chosen" : "" }, ...cells);
    row.style.setProperty("--share", `${100 * probability}%`);
    return row;
  });
  return element("ol", {}, ...rows);
}

function visible(name) {
  const marks = { " ": "·", "\n": "↵", "\t": "⇥" };
  const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return name.replace(/^bytes:(?=\\x)/, "").replace(/[ \p{C}]/gu, (each) => marks[each] ?? escaped(each));
}

function place() {
  const [token, view] = [current?.getClientRects()[0], scroller.getBoundingClientRect()];
  card.hidden = !token || token.bottom < view.top || token.top > view.bottom;
  if (card.hidden) return;
  const { width, height } = card.getBoundingClientRect();
  const fitsBelow = token.bottom + height + 2 * GAP < innerHeight;
  card.style.left = `${Math.max(GAP, Math.min(token.left, view.right - width - GAP))}px`;
  card.style.top = `${Math.max(GAP, fitsBelow ? token.bottom + GAP : token.top - height - GAP)}px`;
}
