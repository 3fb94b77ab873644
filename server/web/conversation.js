// The turns of one mode, and the sending of them. A chat keeps all its turns, and a completion its last.

import { stream } from "./api.js";
import { thumbnailOf } from "./attachments.js";
import { announce, element } from "./dom.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";
import { readSettings, systemPrompt } from "./settings.js";
import { recall, remember } from "./storage.js";
import { drawTrees, plainParagraph } from "./text-view.js";

const REST = 2; // after a draw, this many times as long is left for the reader's scrolling and typing

export class Conversation {
  node = element("div");
  #draft;
  #turns = []; // each has the user's text and images, the reply, the replies that it continues, and a node

  // `change` is given each function that alters the page, so that it can look after the scrolling.
  constructor(mode, change, actions) {
    Object.assign(this, { mode, change, actions });
    this.#draft = recall(`${mode}-draft`) ?? "";
  }

  // What is in the box while this mode is chosen.
  get draft() {
    return this.#draft;
  }

  set draft(text) {
    this.#draft = text;
    remember(`${this.mode}-draft`, text);
  }

  get hasUnshadedReply() {
    return Boolean(this.last) && !this.last.reply.hasProbabilities;
  }

  get last() {
    return this.#turns.at(-1);
  }

  clear() {
    this.#show([]);
  }

  // Throws if a setting is invalid.
  request(model, { text, images = [], replacesLast = false }) {
    const settings = readSettings(this.mode);
    if (this.mode === "completion") {
      return { route: "v1/completions", body: { model: model.id, prompt: text, ...settings } };
    }
    const messages = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
    for (const turn of this.#kept(replacesLast)) {
      messages.push(userMessage(turn), { role: "assistant", content: turn.reply.text });
    }
    messages.push(userMessage({ text, images }));
    return { route: "v1/chat/completions", body: { model: model.id, messages, ...settings } };
  }

  // If it fails or is stopped before anything is written, it puts the turns back as they were, and throws.
  async send(model, { text, images = [], replacesLast = false, earlier = [] }, signal) {
    const reply = new Reply(this.request(model, { text, images, replacesLast }));
    const view = new ReplyView(reply, earlier);
    const before = this.#turns;
    const node = element("div", { className: "turn" }, view.node);
    if (this.mode === "chat" && text.trim()) node.prepend(bubbleOf(text));
    if (images.length) node.prepend(element("div", { className: "shown" }, ...images.map(thumbnailOf)));
    view.draw();
    this.#show([...this.#kept(replacesLast), { text, images, reply, earlier, node }]);

    const redraw = throttled(() => this.change(() => view.draw()));
    try {
      for await (const chunk of stream(reply.request, signal)) {
        reply.add(chunk);
        redraw.request();
      }
    } catch (error) {
      if (reply.isEmpty) {
        this.#show(before);
        throw error;
      }
      if (signal.aborted) reply.stopped = true;
      else reply.error = error.message;
    } finally {
      redraw.cancel();
    }
    this.change(() => view.finish(model, this.actions));
    announce(reply.error || reply.text);
  }

  #kept(replacesLast) {
    return this.mode === "chat" ? this.#turns.slice(0, replacesLast ? -1 : undefined) : [];
  }

  #show(turns) {
    this.change(() => {
      for (const turn of this.#turns) if (!turns.includes(turn)) turn.node.remove();
      for (const turn of turns) if (!turn.node.parentNode) this.node.append(turn.node);
      this.#turns = turns;
    });
  }
}

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text.trim() ? [...parts, { type: "text", text }] : parts };
}

function bubbleOf(text) {
  const bubble = element("div", { className: "said" });
  drawTrees(bubble, [plainParagraph(text)]);
  return bubble;
}

// Calls `draw` at most once a frame, since tokens can come faster than that, and less often if it is slow.
function throttled(draw) {
  let frame = 0;
  let restsUntil = 0;
  const request = () => (frame ||= requestAnimationFrame(onFrame));
  const onFrame = () => {
    frame = 0;
    const began = performance.now();
    if (began < restsUntil) return request();
    draw();
    restsUntil = performance.now() + REST * (performance.now() - began);
  };
  return { request, cancel: () => cancelAnimationFrame(frame) };
}
