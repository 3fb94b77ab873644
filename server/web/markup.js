// Finds code blocks, inline code, headings and bold in a reply. It gives ranges of the text, never HTML,
// so that tokens can be laid over them. Links and images stay as they were written.

const FENCE = /^ *(`{3,})([^`\n]*)(?:\n|$)/gm;
const INLINE = /`(?<code>[^`\n]+)`|\*\*(?<bold>[^\s*](?:[^*\n]*[^\s*])?)\*\*|^#{1,6} (?<heading>.+)/dgm;

// A block has runs, and a language if it is code.
export function wholeBlock(text, language) {
  return { language, runs: [{ start: 0, end: text.length, style: "" }] };
}

export function blocksOf(text) {
  const blocks = [];
  let [start, opening] = [0, null];
  const close = (end) => {
    while (end > start && text[end - 1] === "\n") end--;
    while (!opening && start < end && text[start] === "\n") start++;
    if (opening) blocks.push({ language: opening[2].trim(), runs: [{ start, end, style: "" }] });
    else if (start < end) blocks.push({ runs: runsOf(text, start, end) });
  };
  for (const fence of text.matchAll(FENCE)) {
    const isQuoted = opening && (fence[1].length < opening[1].length || fence[2].trim());
    if (isQuoted) continue;
    close(fence.index);
    [start, opening] = [fence.index + fence[0].length, opening ? null : fence];
  }
  close(text.length); // a block that is still being written is shown as code already
  return blocks;
}

function runsOf(text, start, end) {
  const runs = [];
  let at = start;
  for (const match of text.slice(start, end).matchAll(INLINE)) {
    const [style, [from, to]] = Object.entries(match.indices.groups).find(([, range]) => range);
    runs.push({ start: at, end: start + match.index, style: "" });
    runs.push({ start: start + from, end: start + to, style });
    at = start + match.index + match[0].length;
  }
  return [...runs, { start: at, end, style: "" }];
}
