// markdown-it, set up for what models write. Only its tokens are used, and never its HTML.

import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
// Scripts that put no space round a word, or none before a suffix. Emphasis in them always touches letters.
const UNSPACED = /[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{sc=Hangul}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}]/u;
const OPERAND_END = /[\p{L}\p{M}\p{N})\]]/u;
const OPERAND_START = /[\p{L}\p{N}(]/u;
const LITERAL_MARKS = /_{2,}|\\[()[\]{}\\,;!]/y; // as in __init__, and in LaTeX's \( and \\
const STARS = /\*+/y;

export const parser = new MarkdownIt({ html: false, linkify: true });

// Entities are HTML, which stays as written. A link's definition would vanish from the text, and would
// change blocks that were drawn long before it.
parser.disable(["entity", "reference"]);
parser.validateLink = (url) => SAFE_LINK.test(url); // any other link stays as the text that spells it
parser.normalizeLinkText = (url) => url;
parser.inline.ruler.before("escape", "literal_marks", keepLiteralMarks);

// An inline rule that takes marks as plain text where they are code or mathematics, and not emphasis.
function keepLiteralMarks(state, silent) {
  const marks = matchAt(LITERAL_MARKS, state) ?? starsInsideWord(state);
  if (!marks) return false;
  if (!silent) state.pending += marks;
  state.pos += marks.length;
  return true;
}

// The stars of x**2 or (a)*(b), if the parser is at some.
function starsInsideWord(state) {
  const stars = matchAt(STARS, state);
  if (!stars) return null;
  const before = state.src.charAt(state.pos - 1);
  const after = state.src.charAt(state.pos + stars.length);
  const isInside = OPERAND_END.test(before) && OPERAND_START.test(after);
  return isInside && !UNSPACED.test(before + after) ? stars : null;
}

function matchAt(pattern, { src, pos, posMax }) {
  pattern.lastIndex = pos;
  return pattern.exec(src)?.[0].slice(0, posMax - pos);
}
