import { announce, element, quietButton } from "./dom.js";

const CONFIRMATION_MS = 1500;

export function copyButton(getText) {
  const button = quietButton("Copy", () => copy(button, getText()));
  return button;
}

export async function copy(button, text) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    isCopied = copyBySelection(button, text); // plain HTTP has no navigator.clipboard, except on localhost
  }
  button.textContent = isCopied ? "Copied" : "Could not copy";
  announce(button.textContent);
  setTimeout(() => (button.textContent = "Copy"), CONFIRMATION_MS);
}

function copyBySelection(button, text) {
  const field = element("textarea", { className: "unseen", value: text, readOnly: true });
  button.after(field); // nothing outside an open dialog can be selected
  field.focus({ preventScroll: true });
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus();
  return isCopied;
}
