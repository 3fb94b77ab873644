// One reply as data: its text, its tokens and its timing, gathered from the chunks of either route.

export class Reply {
  text = "";
  reasoning = "";
  finishReason = null;
  usage = null;
  stopped = false;
  error = "";
  #tokens = []; // each with its offset in the text, which the server counts in code points
  #indices = []; // of each code point in `text`, which JavaScript counts in UTF-16 units
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #decoded = 0;
  #sentAt = performance.now();
  #firstAt = null;
  #lastAt = null;

  constructor(request) {
    this.request = request;
  }

  // The text that a completion continues. A chat has none.
  get prompt() {
    return this.request.body.prompt;
  }

  get hasProbabilities() {
    return Boolean(this.request.body.logprobs);
  }

  get isEmpty() {
    return !this.text && !this.reasoning;
  }

  get msToFirstToken() {
    return this.#firstAt - this.#sentAt;
  }

  // The first token's time is the prompt's, so it is left out. Zero if there is too little to measure.
  get tokensPerSecond() {
    const ms = this.#lastAt - this.#firstAt;
    return ms > 1 ? (1000 * (this.usage.completion_tokens - 1)) / ms : 0;
  }

  add({ choices: [choice], usage }) {
    this.usage = usage ?? this.usage;
    if (!choice || choice.delta?.role) return; // a chat's opening chunk comes before the model has run
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
    this.finishReason = choice.finish_reason;
    this.reasoning += choice.delta?.reasoning_content ?? "";
    for (const character of choice.text ?? choice.delta.content ?? "") {
      this.#indices.push(this.text.length);
      this.text += character;
    }
    if (choice.logprobs?.content) this.#addChatTokens(choice.logprobs.content);
    else if (choice.logprobs) this.#addCompletionTokens(choice.logprobs);
  }

  // The stretch of text that each token wrote, counted from the start of a completion's prompt. The tokens
  // that share one character share one span.
  spans() {
    const lead = this.prompt?.length ?? 0;
    const indexOf = (token) => lead + (this.#indices[token?.offset] ?? this.text.length);
    const spans = [];
    let tokens = [];
    this.#tokens.forEach((token, number) => {
      const [start, end] = [indexOf(token), indexOf(this.#tokens[number + 1])];
      tokens.push(token);
      if (end === start) return;
      spans.push({ start, end, tokens });
      tokens = [];
    });
    return spans;
  }

  #addChatTokens(entries) {
    for (const { token, logprob, bytes, top_logprobs: top } of entries) {
      const others = top.map((other) => [other.token, other.logprob]);
      this.#tokens.push({ name: token, logprob, top: others, offset: this.#decoded });
      this.#decoded += [...this.#decoder.decode(Uint8Array.from(bytes), { stream: true })].length;
    }
  }

  #addCompletionTokens({ tokens, token_logprobs: logprobs, top_logprobs: tops, text_offset: offsets }) {
    tokens.forEach((name, number) => {
      const top = Object.entries(tops[number]).sort((a, b) => b[1] - a[1]);
      this.#tokens.push({ name, logprob: logprobs[number], top, offset: offsets[number] });
    });
  }
}
