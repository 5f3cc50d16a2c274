// Where the fleet lies on its canvas, and the gestures that zoom and pan it.

import { placeOf, state } from "./state.js";
import { clamp, element, positions, positionsOf, run } from "./tables.js";

const [MOST_ZOOM, MARGIN_PX, LEAST_DRAG_PX, REACH_PX] = [500, 24, 5, 20];
const fleetCanvas = element("fleet");

export const extent = [positions.x, positions.y].map((axis) =>
  axis.reduce((most, value) => Math.max(most, value), 0),
);

/** Return a distance within which only a quarter of the peers have another. */
function closeSpacing() {
  const starts = positionsOf.map(([row]) => [positions.x[row], positions.y[row]]);
  const nearest = starts.map(([x, y]) =>
    starts.reduce((least, other) => {
      const square = (other[0] - x) ** 2 + (other[1] - y) ** 2;
      return square > 0 && square < least ? square : least;
    }, 1),
  );
  return Math.sqrt(Float64Array.from(nearest).sort()[nearest.length >> 2]);
}

const spacing = closeSpacing();
const canvasSize = () => [fleetCanvas.clientWidth, fleetCanvas.clientHeight];

function pixelsPerUnit(zoom) {
  const fits = canvasSize().map((size, axis) => (size - 2 * MARGIN_PX) / (extent[axis] || 1e-3));
  return zoom * Math.min(...fits);
}

export const discRadius = () => clamp(0.4 * spacing * pixelsPerUnit(state.zoom), 2.5, 10);

/** Return every peer's place on the canvas. */
export function screenPlaces() {
  const [[width, height], scale] = [canvasSize(), pixelsPerUnit(state.zoom)];
  return run.names.map((_, peer) => {
    const [x, y] = placeOf(peer);
    return [
      width / 2 + scale * (x - extent[0] / 2 - state.x),
      height / 2 - scale * (y - extent[1] / 2 - state.y),
    ];
  });
}

/** Keep a view on the fleet. With no zoom, it shows the whole. */
export function bounded({ zoom, x, y }) {
  const within = clamp(zoom, 1, MOST_ZOOM);
  const [across, up] = extent.map((size) => (within > 1 ? size / 2 : 0));
  return { zoom: within, x: clamp(x, -across, across), y: clamp(y, -up, up) };
}

/** Return the view that is zoomed by a factor, with what lay at one pixel now at another. */
export function moved(factor, from = canvasSize().map((size) => size / 2), to = from) {
  const [[width, height], zoom] = [canvasSize(), clamp(state.zoom * factor, 1, MOST_ZOOM)];
  const [before, after] = [state.zoom, zoom].map(pixelsPerUnit);
  const x = state.x + (from[0] - width / 2) / before - (to[0] - width / 2) / after;
  const y = state.y - (from[1] - height / 2) / before + (to[1] - height / 2) / after;
  return { zoom, x, y };
}

/** Return the view that has a peer in its middle, if the peer is out of sight. */
export function showing(peer) {
  const size = canvasSize();
  const isOut = screenPlaces()[peer]?.some((pixel, axis) => pixel < 0 || pixel > size[axis]);
  if (!isOut) return {};
  const [x, y] = placeOf(peer);
  return { x: x - extent[0] / 2, y: y - extent[1] / 2 };
}

const apart = (one, other) => Math.hypot(one[0] - other[0], one[1] - other[1]);
const pixelOf = (event) => [event.offsetX, event.offsetY];

function peerAt(pixel) {
  const distances = screenPlaces().map((place) => apart(place, pixel));
  return distances.indexOf(Math.min(...distances.filter((distance) => distance < REACH_PX)));
}

/** Call `update` with each new view or chosen peer, and `hover` with the peer under the mouse. */
export function listenToGestures(update, hover) {
  const pointers = new Map();
  let isDrag = false;
  const on = (name, listener) => fleetCanvas.addEventListener(name, listener, { passive: false });
  on("pointerdown", (event) => {
    if (event.button) return;
    fleetCanvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, pixelOf(event));
    isDrag = pointers.size > 1;
  });
  on("pointermove", (event) => {
    const [from, to] = [pointers.get(event.pointerId), pixelOf(event)];
    if (!from) return hover(peerAt(to), to);
    isDrag ||= apart(from, to) >= LEAST_DRAG_PX;
    if (!isDrag) return;
    pointers.set(event.pointerId, to);
    // A pinch zooms about the finger that didn't move.
    const [, still] = [...pointers].find(([id]) => id !== event.pointerId) ?? [];
    update(still ? moved(apart(to, still) / apart(from, still) || 1, still) : moved(1, from, to));
  });
  on("lostpointercapture", (event) => pointers.delete(event.pointerId));
  on("pointerleave", () => hover(-1));
  on("click", (event) => isDrag || update({ peer: peerAt(pixelOf(event)) }));
  on("wheel", (event) => {
    // With nothing left to zoom out of, the wheel scrolls the page.
    if (state.zoom === 1 && event.deltaY >= 0) return;
    event.preventDefault();
    update(moved(2 ** (-event.deltaY / (event.deltaMode ? 6 : 200)), pixelOf(event)));
  });
}
