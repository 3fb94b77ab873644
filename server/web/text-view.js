// Draws a reply's text, cut at its tokens. A redraw keeps every node that has not changed.

import { copyButton } from "./clipboard.js";
import { element, setText } from "./dom.js";

const SHADES = [0.9, 0.6, 0.3, 0.1]; // each of these that a probability falls short of darkens it

const keys = new WeakMap();
const tokensByNode = new WeakMap();

export const tokensOf = (node) => tokensByNode.get(node);

export function drawText(parent, text, blocks, spans) {
  const cut = cutter(spans);
  reconcile(parent, blocks, blockKey, blockNode, (node, block) => {
    const pieces = block.runs.flatMap(cut);
    reconcile(node.querySelector(".pieces"), pieces, pieceKey, pieceNode, (child, { start, end }) =>
      setText(child, text.slice(start, end)),
    );
  });
}

export function codeBlock(label, code) {
  const head = element("figcaption", {}, element("span", {}, label), copyButton(() => code.textContent));
  return element("figure", {}, head, element("pre", {}, code));
}

// Returns a function that cuts a run wherever a span ends. Runs must come to it in order.
function cutter(spans) {
  let number = 0;
  return ({ start, end, style }) => {
    const pieces = [];
    while (start < end) {
      while (spans[number]?.end <= start) number++;
      const stop = Math.min(end, spans[number]?.end ?? end);
      pieces.push({ start, end: stop, style, tokens: spans[number]?.tokens });
      start = stop;
    }
    return pieces;
  };
}

function reconcile(parent, items, keyOf, make, update) {
  const old = [...parent.children];
  items.forEach((item, number) => {
    let node = old[number];
    if (keys.get(node) !== keyOf(item)) {
      node = make(item);
      keys.set(node, keyOf(item));
      if (old[number]) old[number].replaceWith(node);
      else parent.append(node);
    }
    update(node, item);
  });
  for (const node of old.slice(items.length)) node.remove();
}

const blockKey = ({ language, lead }) => JSON.stringify([language, lead]);

const pieceKey = ({ start, style, tokens }) => `${start} ${style} ${tokens?.length}`;

function blockNode({ language, lead = "" }) {
  if (language !== undefined) return codeBlock(language, element("code", { className: "pieces" }));
  const pieces = element("span", { className: "pieces" });
  return element("p", { dir: "auto" }, element("span", { className: "lead" }, lead), pieces);
}

function pieceNode({ style, tokens }) {
  const node = element("span", { className: style });
  if (tokens) {
    const probability = Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0));
    node.classList.add("token");
    node.dataset.shade = SHADES.filter((least) => probability < least).length;
    tokensByNode.set(node, tokens);
  }
  return node;
}
