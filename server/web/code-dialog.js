// The dialog that shows a request as curl or Python.

import { copy } from "./clipboard.js";
import { byId } from "./dom.js";
import * as snippets from "./snippets.js";

export function showCode(request) {
  const [languages, snippet, button] = ["languages", "snippet", "copy-code"].map(byId);
  const draw = () => (snippet.textContent = snippets[languages.querySelector(":checked").value](request));
  languages.onchange = draw;
  button.onclick = () => copy(button, snippet.textContent);
  draw();
  byId("code").showModal();
}
