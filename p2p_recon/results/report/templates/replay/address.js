// The view in the page's address. Anyone may write an address, so it only picks among what exists.

import { chosenClass, OPENING, state } from "./state.js";
import { run } from "./tables.js";
import { parseTime } from "./text.js";

/** Browsers refuse to change the address more than a few times a second. */
const ADDRESS_DELAY_MS = 200;
let addressTimer = 0;

/** Return the view that the address holds, or nothing if it only names a section. */
export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!["t", "client", "class", "colour", "zoom"].some((key) => given.has(key))) return {};
  const number = (key, usual, read = Number) => {
    const value = given.has(key) ? read(given.get(key)) : usual;
    return Number.isFinite(value) ? value : usual;
  };
  const label = run.classes.indexOf(given.get("class"));
  const countsClasses = given.get("colour") === "classes" && run.classes.length;
  return {
    time: number("t", OPENING.time, parseTime),
    peer: run.names.indexOf(given.get("client")),
    colour: label >= 0 ? String(label) : countsClasses ? "classes" : "score",
    ...Object.fromEntries(["zoom", "x", "y"].map((key) => [key, number(key, OPENING[key])])),
  };
}

export function writeAddress() {
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => {
    const view = new URLSearchParams({ t: Number(state.time.toFixed(6)) });
    if (state.peer >= 0) view.set("client", run.names[state.peer]);
    if (chosenClass() >= 0) view.set("class", run.classes[chosenClass()]);
    if (state.colour === "classes") view.set("colour", "classes");
    for (const key of state.zoom > 1 ? ["zoom", "x", "y"] : []) {
      view.set(key, Number(state[key].toFixed(6)));
    }
    history.replaceState(null, "", `#${view}`);
  }, ADDRESS_DELAY_MS);
}
