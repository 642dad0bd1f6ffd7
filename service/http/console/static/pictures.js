// Reads a picture for a trial request: its bytes as they are, and a small preview.

import { h } from "./dom.js";
import { bytes } from "./format.js";

export const MOST_PICTURES = 256;
const LARGEST_BYTES = 32 << 20;
const PREVIEW_PIXELS = 128;

export async function readPicture(file) {
  if (file.size > LARGEST_BYTES) throw new Error(`${file.name} has ${bytes(file.size)}, and a picture may have ${bytes(LARGEST_BYTES)}; choose a smaller one`);
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read; choose a JPEG, PNG or WebP file`));
    reader.readAsDataURL(file);
  });
  // The server judges what is a picture, so one that the browser cannot draw is still sent.
  return { name: file.name, url, preview: await preview(file).catch(() => null) };
}

/** Drawn afresh, so the page holds only pixels of its own making. */
async function preview(file) {
  const bitmap = await createImageBitmap(file);
  const scale = PREVIEW_PIXELS / Math.max(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width, bitmap.height].map((size) => Math.ceil(size * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas.toDataURL();
}

export const shownPicture = ({ name, preview: src }) =>
  h("span.picture", src && h("img", { src, alt: "" }), h("span.wraps", name));
