// Sends several requests at once, so that a lone visitor can watch batching and shared pages.

import { stream } from "./api.js";
import { byId } from "./dom.js";
import { count, duration, rate } from "./format.js";

const OPENING =
  "A printer lays several pages on one large sheet, prints both sides, and folds it. Folded once, the " +
  "sheet makes a folio of two leaves. Folded twice, it makes a quarto of four. Folded three times, it " +
  "makes an octavo of eight leaves, small enough to carry in a pocket. The folded sheets are gathered in " +
  "order, sewn through their folds, trimmed, and bound between boards.";
// Four, because a browser opens six connections to a server, and the chat and the polling need one each.
const ENDINGS = ["The paper", "The ink", "The binder", "The reader"];
const TOKENS = 64;
const EXPLANATION = byId("crowd-result").textContent;

let showsOutage = false;

// Takes back the report of an outage, now that the server answers.
export function endCrowdOutage() {
  if (showsOutage) byId("crowd-result").textContent = EXPLANATION;
  showsOutage = false;
}

export async function runCrowd(model) {
  const [button, result] = [byId("crowd"), byId("crowd-result")];
  if (button.ariaDisabled === "true") return; // `disabled` would drop the keyboard's focus
  button.ariaDisabled = "true";
  showsOutage = false;
  const opening = OPENING.slice(0, model.context / 2); // no token is shorter than a character
  const began = performance.now();
  try {
    const usages = await Promise.all(ENDINGS.map((ending) => usageOf(`${opening} ${ending}`)));
    const ms = performance.now() - began;
    const sum = (pick) => usages.reduce((total, usage) => total + pick(usage), 0);
    const written = sum((usage) => usage.completion_tokens);
    const cached = sum((usage) => usage.prompt_tokens_details.cached_tokens);
    result.textContent =
      `${count(written)} tokens in ${duration(ms)}, or ${rate((1000 * written) / ms)} tokens/s together. ` +
      `${count(cached)} of ${count(sum((usage) => usage.prompt_tokens))} prompt tokens were reused.`;
  } catch (error) {
    result.textContent = error.message;
    showsOutage = Boolean(error.isOutage);
  } finally {
    button.ariaDisabled = "false";
  }
}

async function usageOf(prompt) {
  const request = { route: "v1/completions", body: { prompt, max_tokens: TOKENS, ignore_eos: true } };
  let usage = null;
  for await (const chunk of stream(request)) usage = chunk.usage;
  return usage;
}
