// What both canvases share: colours and lines.

import { clamp } from "./tables.js";

// These are points of viridis, which reads the same with any kind of colour blindness.
const SHADES = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];
const THEME_NAMES = ["ink", "paper", "muted", "edge", "mean", "chosen", "failed", "hop"];

/** This holds the page's colours, which `begin` reads afresh. */
export const theme = {};

export function shade(share) {
  const place = clamp(share, 0, 1) * (SHADES.length - 1);
  const below = Math.min(SHADES.length - 2, Math.floor(place));
  const mixed = SHADES[below].map(
    (low, index) => low + (place - below) * (SHADES[below + 1][index] - low),
  );
  return `rgb(${mixed.map(Math.round).join()})`;
}

/** Clear a canvas, at the screen's own resolution, and return its pen and its size. */
export function begin(canvas) {
  const style = getComputedStyle(canvas);
  for (const name of THEME_NAMES) theme[name] = style.getPropertyValue(`--${name}`);
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down) {
    Object.assign(canvas, { width: across, height: down });
  }
  const pen = canvas.getContext("2d");
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.clearRect(0, 0, width, height);
  Object.assign(pen, { font: "12px system-ui, sans-serif", lineJoin: "round" });
  return [pen, width, height];
}

export function stroke(pen, colour, width, lines, dashes = []) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: width });
  pen.setLineDash(dashes);
  pen.beginPath();
  for (const [first, ...rest] of lines) {
    pen.moveTo(...first);
    for (const point of rest) pen.lineTo(...point);
  }
  pen.stroke();
  pen.setLineDash([]);
}

export const cross = ([x, y], size) =>
  [size, -size].map((slope) => [
    [x - size, y - slope],
    [x + size, y + slope],
  ]);
