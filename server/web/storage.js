// Texts that outlast a reload. They belong to this tab, and go when it is closed.

// Servers that are mounted under different prefixes share an origin, and so a storage.
const itemOf = (name) => `octavo-${name} ${new URL("..", import.meta.url)}`;

// Returns null if nothing is kept under the name.
export function recall(name) {
  try {
    return sessionStorage.getItem(itemOf(name));
  } catch {
    return null; // where a browser blocks storage, even looking at it throws
  }
}

// Keeps a text, or forgets it if it is null.
export function remember(name, text) {
  try {
    sessionStorage.removeItem(itemOf(name)); // so that a text too long to keep leaves no older one behind
    if (text !== null) sessionStorage.setItem(itemOf(name), text);
  } catch {
    // Storage is blocked or full, and the text lasts until a reload.
  }
}
