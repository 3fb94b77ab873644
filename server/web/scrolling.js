// Keeps the end of the conversation in view, unless the reader has scrolled away from it.

import { byId } from "./dom.js";

const FOLLOWING_PX = 4; // a reader further than this from the end is left where they are

const scroller = byId("scroller");

let isFollowing = true;
let knownSize = "";

const size = () => `${scroller.clientWidth} ${scroller.clientHeight}`;

export function watchScrolling() {
  scroller.addEventListener("scroll", notePlace);
  new ResizeObserver(follow).observe(scroller);
}

// Runs a function that alters the page.
export function keepingPlace(alter) {
  notePlace();
  alter();
  follow();
}

export function scrollToEnd() {
  isFollowing = true;
  follow();
}

// The end also leaves the view when a phone turns, its keyboard opens or a panel covers the conversation.
// None of those is the reader's scrolling.
function notePlace() {
  if (!scroller.clientHeight || size() !== knownSize) return;
  isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING_PX;
}

function follow() {
  knownSize = size();
  if (isFollowing && byId("welcome").hidden) scroller.scrollTop = scroller.scrollHeight;
}
