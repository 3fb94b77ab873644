// Turns Markdown into trees, one for each top-level block, while the text is still growing.

import { hasRightToLeft, withDirections } from "./direction.js";
import { parser } from "./markdown-parser.js";
import { branch, codeBranch, leaf } from "./tree.js";

// More text can change the last block, and can join it to the one before, as when "2" becomes "2. Then".
const OPEN_BLOCKS = 2;
const DEEPEST = 40; // a model that is stuck on one mark can nest emphasis until the stack overflows
const LINE_END = /\r\n?|\n/g;
const BLANK = /[\s\0\ufffd]/; // what the parser may put in, or put in the place of something else

export class MarkdownReader {
  #settled = []; // the blocks that no later text can change, which are not parsed again
  #openFrom = 0;

  // `text` must begin with the text of the call before. A settled block is the same object each time.
  blocks(text) {
    const source = new Source(text.slice(this.#openFrom), this.#openFrom);
    const tokens = parser.parse(source.text, {});
    const trees = treesOf(tokens, source);
    const open = hasRightToLeft(source.text) ? trees.map(withDirections) : trees;
    if (open.length > OPEN_BLOCKS) {
      const firstOpen = tokens.filter(({ level, nesting }) => level === 0 && nesting >= 0).at(-OPEN_BLOCKS);
      this.#openFrom += source.lineStarts[firstOpen.map[0]];
      this.#settled = this.#settled.concat(open.splice(0, open.length - OPEN_BLOCKS));
    }
    return this.#settled.concat(open);
  }
}

// Finds where the parser's text came from. Its tokens give only lines, but they come in the source's order.
class Source {
  #at = 0;

  constructor(text, offset) {
    this.text = text;
    this.offset = offset;
    this.lineStarts = [0, ...Array.from(text.matchAll(LINE_END), (end) => end.index + end[0].length)];
  }

  skipToLine(line) {
    this.#at = Math.max(this.#at, this.lineStarts[line] ?? this.text.length);
  }

  skip(marks) {
    const found = this.text.indexOf(marks, this.#at);
    if (found >= 0) this.#at = found + marks.length;
  }

  // Passes the "](address)" that ends a link.
  skipDestination() {
    this.skip("](");
    const destination = parser.helpers.parseLinkDestination(this.text, this.#at, this.text.length);
    if (destination.ok) this.#at = destination.pos;
    this.skip(")");
  }

  // Passes `content`, and returns it as leaves. A leaf ends wherever the parser left something out.
  take(content) {
    const leaves = [];
    for (let from = 0, to = 0; from < content.length; from = to) {
      const found = BLANK.test(content[from]) ? -1 : this.text.indexOf(content[from], this.#at);
      if (found >= 0) this.#at = found;
      const start = this.offset + this.#at;
      while (to < content.length && content[to] === this.text[this.#at]) {
        to++;
        this.#at++;
      }
      if (to === from) {
        to++;
        if (BLANK.test(this.text.charAt(this.#at))) this.#at++;
      }
      leaves.push(leaf(content.slice(from, to), start));
    }
    return leaves;
  }
}

// The tokens are flat: one opens an element, its content follows, and another closes it.
function treesOf(tokens, source) {
  const path = [branch("")];
  for (const token of tokens) {
    if (token.map) source.skipToLine(token.map[0]);
    skipMarks(token, source);
    if (token.nesting && token.level > DEEPEST) continue;
    if (token.nesting > 0) {
      path.push(branch(token.tag, [], propertiesOf(token, path.at(-1))));
      continue;
    }
    const nodes = token.nesting < 0 ? [closed(path.pop())] : contentOf(token, source);
    for (const node of nodes) path.at(-1).children.push(node);
  }
  return path[0].children;
}

// Or the 1 of "1. 1 egg" would be found in the item's number.
function skipMarks({ type, info, markup }, source) {
  if (type === "list_item_open") source.skip(info + markup);
  else if (type === "link_close" && !markup) source.skipDestination();
  else if (type === "link_close" && markup === "autolink") source.skip(">");
  else if (type === "heading_open" && markup[0] === "#") source.skip(markup);
  else if (/^(em|strong|s)_/.test(type)) source.skip(markup);
}

function propertiesOf(token, parent) {
  switch (token.type) {
    case "link_open":
      return linkProperties(token.attrGet("href"));
    case "ordered_list_open":
      return { start: Number(token.attrGet("start") ?? 1) };
    case "list_item_open":
      // A countdown keeps its numbers. Only a list that repeats its first number asks to be counted.
      if (!token.info || Number(token.info) === parent.properties.start) return {};
      return { value: Number(token.info) };
    case "paragraph_open":
      return token.hidden ? { className: "tight" } : {};
    case "th_open":
    case "td_open":
      return token.attrGet("style") ? { className: token.attrGet("style").replace("text-align:", "") } : {};
    default:
      return {};
  }
}

const linkProperties = (href) => (href ? { href, title: href, target: "_blank", rel: "noreferrer" } : {});

// What stands in the tree for an element whose content is complete.
function closed(node) {
  if (node.tag === "table") return branch("div", [node], { className: "table" }); // which can scroll
  if (node.tag === "a" && !node.children.length) node.children.push(leaf(node.properties.href ?? ""));
  return node;
}

function contentOf(token, source) {
  switch (token.type) {
    case "inline":
      return treesOf(token.children, source);
    case "softbreak":
    case "hardbreak":
      return source.take("\n");
    case "hr":
      return [branch("hr")];
    case "code_inline": {
      source.skip(token.markup);
      const code = branch("code", source.take(token.content), { dir: "ltr" });
      source.skip(token.markup);
      return [code];
    }
    case "fence":
    case "code_block":
      if (token.type === "fence") source.skipToLine(token.map[0] + 1);
      return [codeBranch(token.info.trim(), source.take(token.content.replace(/\n$/, "")))];
    case "image": {
      // A link to it, since fetching it would tell its host whatever the model put in the address.
      const properties = { ...linkProperties(token.attrGet("src")), className: "image" };
      const link = branch("a", treesOf(token.children, source), properties);
      source.skipDestination();
      return [closed(link)];
    }
    default:
      return source.take(token.content);
  }
}
