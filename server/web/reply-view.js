// One reply on the page: its reasoning, text, speed, ending and buttons.

import { copyButton } from "./clipboard.js";
import { showCode } from "./code-dialog.js";
import { element, quietButton, setNotice } from "./dom.js";
import { count, counted, duration, rate } from "./format.js";
import { MarkdownReader } from "./markdown.js";
import { drawTrees, plainParagraph } from "./text-view.js";
import { codeBranch, leaf } from "./tree.js";

// Under a line of text, a lone dash makes a heading of it. It is nearly always the start of a list.
const UNDECIDED_LINE = /\n *- ?$/;
const LAST_LINE_HOLDERS = "ul, ol, li, blockquote, div, table, thead, tbody, tr, figure, pre, :has(> .line)";

export class ReplyView {
  #thought = element("div");
  #reasoning = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thought);
  #text = element("div", { className: "text" });
  #markdown = new MarkdownReader();
  #caret = null; // the element at whose end the next text will come
  node = element("article", { className: "reply", ariaBusy: "true" }, this.#reasoning, this.#text);

  // `earlier` are the replies that a completion continues. Their texts end its prompt.
  constructor(reply, earlier) {
    this.reply = reply;
    this.earlier = earlier;
    if ([...earlier, reply].some((each) => each.hasProbabilities)) {
      this.#text.tabIndex = 0;
      this.#text.setAttribute("role", "group");
      this.#text.ariaLabel = "Reply. The left and right arrows show each token's alternatives.";
    }
  }

  draw() {
    const { reasoning } = this.reply;
    if (reasoning && this.#reasoning.hidden) Object.assign(this.#reasoning, { hidden: false, open: true });
    drawTrees(this.#thought, [plainParagraph(reasoning.trim())]);
    drawTrees(this.#text, this.#trees(), this.#spans());
    this.#moveCaret();
  }

  // `actions` has, by label, what can be done to a reply while it is the last.
  finish(model, actions) {
    const { reply } = this;
    this.node.ariaBusy = "false";
    this.draw();
    const ending = element("p", { className: reply.error ? "error" : "ending" });
    setNotice(ending, endingOf(reply, model.context));
    const buttons = element("div", { className: "actions" });
    for (const [label, act] of Object.entries(actions)) {
      buttons.append(Object.assign(quietButton(label, act), { className: "quiet if-last" }));
    }
    buttons.append(
      copyButton(() => (reply.prompt ?? "") + reply.text),
      quietButton("Copy as curl or Python", () => showCode(reply.request)),
    );
    const speed = element("ul", { className: "speed" }, ...(reply.usage ? speedOf(reply) : []));
    this.node.append(ending, element("footer", {}, speed, buttons));
  }

  #trees() {
    const { text, prompt, request } = this.reply;
    if (prompt !== undefined) {
      const typed = (this.earlier[0] ?? this.reply).prompt;
      return [plainParagraph(prompt.slice(typed.length) + text, typed)];
    }
    if (request.body.response_format && text) return [codeBranch("json", [leaf(text, 0)])];
    return this.#markdown.blocks(this.node.ariaBusy === "true" ? text.replace(UNDECIDED_LINE, "") : text);
  }

  #spans() {
    return [...this.earlier, this.reply].flatMap((reply) => reply.spans());
  }

  #moveCaret() {
    let last = this.#text.lastElementChild;
    while (last?.lastElementChild && last.matches(LAST_LINE_HOLDERS)) last = last.lastElementChild;
    if (last === this.#caret) return;
    this.#caret?.classList.remove("caret");
    last?.classList.add("caret");
    this.#caret = last;
  }
}

function speedOf({ usage, msToFirstToken, tokensPerSecond }) {
  const fact = (figure, words) => element("li", {}, element("b", {}, figure), ` ${words}`);
  const { cached_tokens: cached } = usage.prompt_tokens_details;
  const written = counted(usage.completion_tokens, "token");
  return [
    tokensPerSecond ? fact(`${rate(tokensPerSecond)} tokens/s`, `for ${written}`) : fact(written, ""),
    fact(duration(msToFirstToken), "to the first"),
    fact(`${count(cached)} of ${count(usage.prompt_tokens)}`, "prompt tokens cached"),
  ];
}

function endingOf({ error, stopped, finishReason, usage, isEmpty }, context) {
  if (error) return error;
  if (stopped && !finishReason) return "Stopped.";
  if (finishReason !== "length") return isEmpty ? "The model ended without writing anything." : "";
  if (!usage || usage.total_tokens < context) return "Cut off at Max tokens.";
  return `The context of ${counted(context, "token")} is full. Clear to start again.`;
}
