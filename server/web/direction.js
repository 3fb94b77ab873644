// Gives each paragraph and line of a tree its own direction, so that Arabic and Hebrew read in order.
//
// dir="auto" looks only at the first letter, which is wrong for an Arabic sentence that opens with a Latin
// name. Nor does it look into children that have a direction, as a list's items do.

import { branch } from "./tree.js";

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;
const WORD = /\p{L}[\p{L}\p{M}]*/gu;
const BLOCK = /^(p|h\d|ul|ol|li|blockquote|div|table|th|td)$/;
const OUTVOTING = 2; // the first word decides, unless the other direction has over this many times its words

export const hasRightToLeft = (text) => RIGHT_TO_LEFT.test(text);

// Returns the tree with directions, if it needs any. What has no words takes its parent's.
export const withDirections = (tree) => (hasRightToLeft(proseOf(tree)) ? directed(tree) : tree);

function directed(node) {
  if (!node.tag || node.language !== undefined) return node;
  const children = node.tag === "p" ? directedLines(node.children) : node.children.map(directed);
  const dir = BLOCK.test(node.tag) ? directionOf(node) : "";
  return branch(node.tag, children, dir ? { ...node.properties, dir } : node.properties);
}

function directedLines(children) {
  const lines = [[]];
  for (const child of children) {
    lines.at(-1).push(child);
    if (proseOf(child).endsWith("\n")) lines.push([]);
  }
  if (lines.length === 1) return children;
  return lines
    .filter((line) => line.length)
    .map((line) => {
      const dir = directionOf(branch("span", line));
      return branch("span", line, dir ? { className: "line", dir } : { className: "line" });
    });
}

function directionOf(node) {
  const words = proseOf(node).match(WORD);
  if (!words) return "";
  const rightToLeft = words.filter(hasRightToLeft).length;
  const leftToRight = words.length - rightToLeft;
  if (hasRightToLeft(words[0])) return leftToRight > OUTVOTING * rightToLeft ? "ltr" : "rtl";
  return rightToLeft > OUTVOTING * leftToRight ? "rtl" : "ltr";
}

// The text without code and bare addresses, which are Latin in any language.
function proseOf(node) {
  if (!node.tag) return node.text.replace(/https?:\/\/\S+/g, "");
  if (node.tag === "code" || node.language !== undefined) return "";
  return node.children.map(proseOf).join("") + (BLOCK.test(node.tag) ? " " : "");
}
