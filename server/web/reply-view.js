// One reply on the page: its reasoning, text, speed, ending and buttons.

import { copyButton } from "./clipboard.js";
import { showCode } from "./code-dialog.js";
import { element, quietButton, setNotice, setText } from "./dom.js";
import { count, counted, duration, rate } from "./format.js";
import { blocksOf, wholeBlock } from "./markup.js";
import { drawText } from "./text-view.js";

export class ReplyView {
  #thought = element("p", { dir: "auto" });
  #reasoning = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thought);
  #text = element("div", { className: "text" });
  node = element("article", { className: "reply", ariaBusy: "true" }, this.#reasoning, this.#text);

  constructor(reply) {
    this.reply = reply;
    if (reply.request.body.logprobs) {
      this.#text.tabIndex = 0;
      this.#text.setAttribute("role", "group");
      this.#text.ariaLabel = "Reply. The left and right arrows show each token's alternatives.";
    }
  }

  draw() {
    const { reasoning, text } = this.reply;
    if (reasoning && this.#reasoning.hidden) Object.assign(this.#reasoning, { hidden: false, open: true });
    setText(this.#thought, reasoning.trim());
    drawText(this.#text, text, this.#blocks(), this.reply.spans());
  }

  // `actions` has, by label, what can be done to a reply while it is the last.
  finish(model, actions) {
    const { reply } = this;
    this.draw();
    const ending = element("p", { className: reply.error ? "error" : "ending" });
    setNotice(ending, endingOf(reply, model.context));
    const buttons = element("div", { className: "actions" });
    for (const [label, act] of Object.entries(actions)) {
      buttons.append(Object.assign(quietButton(label, act), { className: "quiet if-last" }));
    }
    buttons.append(
      copyButton(() => reply.text),
      quietButton("Copy as curl or Python", () => showCode(reply.request)),
    );
    const speed = element("ul", { className: "speed" }, ...(reply.usage ? speedOf(reply) : []));
    this.node.append(ending, element("footer", {}, speed, buttons));
    this.node.ariaBusy = "false";
  }

  #blocks() {
    const { text, request } = this.reply;
    if ("prompt" in request.body) return [{ ...wholeBlock(text), lead: request.body.prompt }];
    return request.body.response_format && text ? [wholeBlock(text, "json")] : blocksOf(text);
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
  if (stopped) return "Stopped.";
  if (finishReason !== "length") return isEmpty ? "The model ended without writing anything." : "";
  if (usage.total_tokens < context) return "Cut off at Max tokens.";
  return `The context of ${counted(context, "token")} is full. Clear to start again.`;
}
