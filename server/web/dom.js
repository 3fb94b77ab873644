// Making elements. A string given as a child becomes a text node, so nothing here parses HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const quietButton = (label, onclick) =>
  element("button", { type: "button", className: "quiet", onclick }, label);

// Changes as little as it can, so that a selection survives and a screen reader does not repeat itself.
export function setData(textNode, text) {
  if (!text.startsWith(textNode.data)) textNode.data = text;
  else if (text !== textNode.data) textNode.appendData(text.slice(textNode.length));
}

export function setText(parent, text) {
  setData(parent.firstChild ?? parent.appendChild(new Text()), text);
}

// For a message that takes no room while there is nothing to say.
export function setNotice(notice, text) {
  notice.hidden = !text;
  setText(notice, text);
}

export function announce(text) {
  byId("announcer").textContent = text;
}
