// The images that go with the next message: attached, pasted or dropped, and shown above the box.

import { byId, element } from "./dom.js";

const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Each turn sends all the images again, so a camera's photos would soon outgrow a request.
const LARGEST_FILE = 1 << 20;
const LONGEST_SIDE = 2048; // of a file that is larger, once it is scaled down
const THUMBNAIL_SIDE = 480;

let attached = []; // each has a name, a data: URL and a thumbnail
let reading = Promise.resolve(); // files are read one after another, so that they keep their order
let refusal = ""; // why none can be attached now
let hooks = null;

// `change` is given each function that alters the page, and `report` an error or null.
export function watchAttachments(given) {
  hooks = given;
  const picker = byId("picker");
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files);
    picker.value = ""; // or the same file could not be chosen again
    byId("draft").focus();
  };
  byId("draft").onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, onDrag);
}

// Says why images cannot be attached, or with "" that they can.
export function setImageRefusal(reason) {
  refusal = reason;
  byId("attach").hidden = Boolean(refusal);
  show(attached);
}

export const attachedImages = () => (refusal ? [] : attached);

// Waits for the files that are still being read, and takes the images out of the box.
export async function takeImages() {
  await reading;
  const taken = attachedImages();
  if (taken.length) show([]);
  return taken;
}

export const putBackImages = (images) => show([...images, ...attached]);

export function thumbnailOf({ name, thumbnail }) {
  const canvas = scaled(thumbnail, THUMBNAIL_SIDE);
  return Object.assign(canvas, { className: "thumbnail", role: "img", ariaLabel: name, title: name });
}

function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault(); // or the browser would leave the page for the file
  byId("composer").classList.toggle("awaiting-drop", event.type === "dragover" && !refusal);
  if (event.type === "drop") attach(event.dataTransfer.files);
}

function attach(files) {
  hooks.report(refusal ? new Error(refusal) : null);
  for (const file of refusal ? [] : files) {
    reading = reading
      .then(() => read(file))
      .then((image) => show([...attached, image]))
      .catch(() => hooks.report(new Error(`${file.name} is not an image that this browser can read.`)));
  }
}

async function read(file) {
  const bitmap = await createImageBitmap(file);
  const isFit = SENT_AS_THEY_ARE.includes(file.type) && file.size <= LARGEST_FILE;
  const url = isFit ? await dataUrlOf(file) : scaled(bitmap, LONGEST_SIDE).toDataURL("image/jpeg", 0.9);
  const thumbnail = scaled(bitmap, THUMBNAIL_SIDE);
  bitmap.close();
  return { name: file.name, url, thumbnail };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

// Draws an image over white, as the model sees it, with no side longer than this.
function scaled(source, longestSide) {
  const scale = Math.min(1, longestSide / Math.max(source.width, source.height));
  const [width, height] = [source.width, source.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(source, 0, 0, width, height);
  return canvas;
}

function show(images) {
  attached = images;
  hooks.change(() => {
    byId("attachments").replaceChildren(...attachedImages().map(removable));
    byId("attachments").hidden = !attachedImages().length;
  });
}

function removable(image) {
  const onclick = () => {
    show(attached.filter((each) => each !== image));
    byId("draft").focus();
  };
  const button = element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, "×");
  return element("li", {}, thumbnailOf(image), button);
}
