// The peers' names on the fleet, wherever they fit.

import { theme } from "./canvas.js";
import { captionOf } from "./text.js";

const [MOST_NAMED, NAME_HEIGHT_PX] = [300, 12];

const overlap = (one, other) =>
  one.left < other.right &&
  other.left < one.right &&
  one.top < other.bottom &&
  other.top < one.bottom;

/** Name each peer at a free corner of its disc. Those in `first` may cover other discs. */
export function drawNames(pen, width, height, places, radius, first) {
  const isInside = (x, y) => x >= 0 && x <= width && y >= 0 && y <= height;
  const visible = [...places.keys()].filter((peer) => isInside(...places[peer]));
  const named = visible.length > MOST_NAMED ? [] : visible;
  const discs = named.map((peer) => {
    const [[x, y], half] = [places[peer], 0.8 * radius];
    return { left: x - half, right: x + half, top: y - half, bottom: y + half };
  });
  const [taken, gap] = [[], 0.8 * radius + 1];
  Object.assign(pen, { fillStyle: theme.ink, strokeStyle: theme.paper, lineWidth: 3 });
  Object.assign(pen, { textAlign: "left", textBaseline: "top" });
  for (const peer of new Set([...first, ...named])) {
    const [[x, y], text] = [places[peer], captionOf(peer)];
    const length = pen.measureText(text).width + 4;
    const corners = [x + gap, x - gap - length].flatMap((left) =>
      [y - gap - NAME_HEIGHT_PX, y + gap].map((top) => {
        return { left, top, right: left + length, bottom: top + NAME_HEIGHT_PX };
      }),
    );
    const free = corners
      .filter((box) => isInside(box.left, box.top) && isInside(box.right, box.bottom))
      .filter((box) => !taken.some((other) => overlap(box, other)));
    const clear = free.find((box) => !discs.some((disc) => overlap(box, disc)));
    const box = clear ?? (first.includes(peer) && free[0]);
    if (!box) continue;
    taken.push(box);
    pen.strokeText(text, box.left + 2, box.top);
    pen.fillText(text, box.left + 2, box.top);
  }
}
