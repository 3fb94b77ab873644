// The turns of one mode, and the sending of them. A chat keeps all its turns, and a completion its last.

import { stream } from "./api.js";
import { announce, element } from "./dom.js";
import { Reply } from "./reply.js";
import { ReplyView } from "./reply-view.js";
import { readSettings, systemPrompt } from "./settings.js";

export class Conversation {
  node = element("div");
  draft = ""; // what was in the box when the other mode was chosen
  #turns = []; // each has the user's text, the reply to it, and their node

  // `change` is given each function that alters the page, so that it can look after the scrolling.
  constructor(mode, change, actions) {
    Object.assign(this, { mode, change, actions });
  }

  get last() {
    return this.#turns.at(-1);
  }

  clear() {
    this.#show([]);
  }

  // Throws if a setting is invalid.
  request(model, text, replacesLast = false) {
    const settings = readSettings(this.mode);
    if (this.mode === "completion") {
      return { route: "v1/completions", body: { model: model.id, prompt: text, ...settings } };
    }
    const messages = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
    for (const turn of this.#kept(replacesLast)) {
      messages.push({ role: "user", content: turn.text }, { role: "assistant", content: turn.reply.text });
    }
    messages.push({ role: "user", content: text });
    return { route: "v1/chat/completions", body: { model: model.id, messages, ...settings } };
  }

  // If it fails or is stopped before anything is written, it puts the turns back as they were, and throws.
  async send(model, text, replacesLast, signal) {
    const reply = new Reply(this.request(model, text, replacesLast));
    const [view, before] = [new ReplyView(reply), this.#turns];
    const said = this.mode === "chat" ? [element("p", { className: "said", dir: "auto" }, text)] : [];
    const node = element("div", { className: "turn" }, ...said, view.node);
    view.draw();
    this.#show([...this.#kept(replacesLast), { text, reply, node }]);

    let frame = 0; // tokens can come faster than a screen shows them
    try {
      for await (const chunk of stream(reply.request, signal)) {
        reply.add(chunk);
        frame ||= requestAnimationFrame(() => {
          frame = 0;
          this.change(() => view.draw());
        });
      }
    } catch (error) {
      if (reply.isEmpty) {
        this.#show(before);
        throw error;
      }
      if (signal.aborted) reply.stopped = true;
      else reply.error = error.message;
    } finally {
      cancelAnimationFrame(frame);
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
