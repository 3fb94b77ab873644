// A text as a tree, which text-view.js draws. Nothing in a tree is ever read as HTML.
//
// A branch stands for an element. A leaf is a run of text, and its `start` says where the run begins in
// what the model wrote, so that tokens can be laid over it. A leaf with no `start` has no tokens.

export const branch = (tag, children = [], properties = {}) => ({ tag, children, properties });

export const leaf = (text, start) => ({ text, start });

export const codeBranch = (language, children) => ({ ...branch("figure", children), language });

// One leaf for each line, with its newline.
export function lineLeaves(text, start) {
  return Array.from(text.matchAll(/[^\n]*\n|[^\n]+/g), (line) => leaf(line[0], start + line.index));
}
