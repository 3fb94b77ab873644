// Draws trees of text, cut at their tokens. A redraw keeps every node that has not changed.

import { copyButton } from "./clipboard.js";
import { hasRightToLeft, withDirections } from "./direction.js";
import { element, setData } from "./dom.js";
import { branch, leaf, lineLeaves } from "./tree.js";

const SHADES = [0.9, 0.6, 0.3, 0.1]; // each of these that a probability falls short of darkens it

const drawn = new WeakMap(); // for each node on the page, the branch or piece that it shows

export const tokensOf = (node) => drawn.get(node).tokens;

// `spans` are the stretches of text that tokens wrote, in order. Text outside them is not shaded.
export function drawTrees(parent, trees, spans = []) {
  const items = trees.flatMap((tree) => (tree.tag ? tree : piecesOf(tree, spans)));
  let node = parent.firstChild;
  for (const item of items) {
    if (!node || !fits(drawn.get(node), item)) {
      const made = nodeFor(item);
      if (node) node.replaceWith(made);
      else parent.append(made);
      node = made;
    }
    if (drawn.get(node) !== item) update(node, item, spans);
    node = node.nextSibling;
  }
  while (node) {
    const surplus = node;
    node = node.nextSibling;
    surplus.remove();
  }
}

// A paragraph of text as it is, in which a `lead` that the model did not write is set apart.
export function plainParagraph(text, lead = "") {
  const needsDirections = hasRightToLeft(lead) || hasRightToLeft(text);
  const leavesOf = needsDirections ? lineLeaves : (whole, start) => (whole ? [leaf(whole, start)] : []);
  const leads = leavesOf(lead, 0).map((line) => branch("span", [line], { className: "lead" }));
  const paragraph = branch("p", [...leads, ...leavesOf(text, lead.length)]);
  return needsDirections ? withDirections(paragraph) : paragraph;
}

export function codeBlock(label, code) {
  const head = element("figcaption", {}, element("span", {}, label), copyButton(() => code.textContent));
  return element("figure", { dir: "ltr" }, head, element("pre", {}, code));
}

// Cuts a leaf wherever a span starts or ends.
function piecesOf({ text, start }, spans) {
  if (start === undefined) return [{ text }];
  const pieces = [];
  for (let from = 0, number = firstEndingAfter(start, spans); from < text.length; ) {
    const span = spans[number];
    const isInside = span?.start <= start + from;
    const to = ((isInside ? span.end : span?.start) ?? Infinity) - start;
    pieces.push({ text: text.slice(from, to), tokens: isInside ? span.tokens : undefined });
    if (isInside) number++;
    from = to;
  }
  return pieces;
}

function firstEndingAfter(position, spans) {
  let low = 0;
  for (let high = spans.length; low < high; ) {
    const middle = (low + high) >> 1;
    if (spans[middle].end > position) high = middle;
    else low = middle + 1;
  }
  return low;
}

// Whether a node that was made for `old` can show `item`.
function fits(old, item) {
  if (old === item) return true;
  if (old.tag !== item.tag) return false;
  if (!item.tag) return old.tokens?.[0] === item.tokens?.[0] && old.tokens?.length === item.tokens?.length;
  return old.language === item.language && JSON.stringify(old.properties) === JSON.stringify(item.properties);
}

function nodeFor({ tag, properties, language, tokens }) {
  if (language !== undefined) return codeBlock(language, element("code"));
  if (tag) return element(tag, properties);
  if (!tokens) return new Text();
  const node = element("span", { className: "token" }, "");
  const probability = Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0));
  node.dataset.shade = SHADES.filter((least) => probability < least).length;
  return node;
}

function update(node, item, spans) {
  if (item.language !== undefined) drawTrees(node.querySelector("code"), item.children, spans);
  else if (item.tag) drawTrees(node, item.children, spans);
  else if (drawn.get(node)?.text !== item.text) setData(item.tokens ? node.firstChild : node, item.text);
  drawn.set(node, item);
}
