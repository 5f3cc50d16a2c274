// The controls and keys. What is drawn depends only on `state`, which changes only here.

import { readAddress, writeAddress } from "./address.js";
import { drawCurve, timeOnCurve } from "./curve.js";
import { drawFleet } from "./fleet.js";
import { showHover, showPanel } from "./panel.js";
import { state } from "./state.js";
import { clamp, element, run } from "./tables.js";
import { clock, inUnit, parseTime, titleOf, whole } from "./text.js";
import { nextEvent, pastIdleTime, previousEvent, speeds } from "./timeline.js";
import { bounded, extent, listenToGestures, moved, showing } from "./viewport.js";

const [KEY_STEPS, KEY_PAN_PX] = [100, 60];
let frameRequest = 0;

function show(changes = {}) {
  Object.assign(state, changes);
  Object.assign(state, bounded(state), { time: clamp(state.time, 0, run.end) });
  element("play").textContent = state.isPlaying ? "Pause" : "Play";
  element("time").value = state.time;
  element("time").ariaValueText = clock(state.time);
  if ("time" in changes) {
    element("typed").value = inUnit(state.time);
    element("typed").setCustomValidity("");
  }
  element("client").value = state.peer;
  element("colour").value = state.colour;
  // Until the fleet is zoomed, a finger on it scrolls the page.
  element("fleet").style.touchAction = state.zoom > 1 ? "none" : "pan-y";
  showPanel();
  drawFleet();
  drawCurve();
}

function update(changes) {
  if ("zoom" in changes) showHover(-1);
  show(changes);
  writeAddress();
}

function playFrom(before) {
  frameRequest = requestAnimationFrame((now) => {
    if (!state.isPlaying) return;
    // A hidden tab gets no frames, and must not jump ahead when it is shown again.
    const due = state.time + clamp((now - before) / 1000, 0, 0.2) * state.speed;
    const time = element("skip").checked ? pastIdleTime(due) : due;
    update({ time, isPlaying: time < run.end });
    playFrom(now);
  });
}

function togglePlay() {
  cancelAnimationFrame(frameRequest);
  update({ isPlaying: !state.isPlaying, time: state.time < run.end ? state.time : 0 });
  playFrom(performance.now());
}

const pauseAt = (time) => update({ time, isPlaying: false });
const choosePeer = (peer) => update({ peer, ...showing(peer) });

const BUTTONS = {
  play: togglePlay,
  previous: () => pauseAt(previousEvent()),
  next: () => pauseAt(nextEvent()),
  in: () => update(moved(2)),
  out: () => update(moved(0.5)),
  fit: () => update({ zoom: 1 }),
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const count = run.names.length + 1;
  const step = (by) => () => update({ time: state.time + (by * run.end) / KEY_STEPS });
  const choose = (by) => () => choosePeer(((state.peer + 1 + by + count) % count) - 1);
  const pan = (x, y) => () => update(moved(1, [x * KEY_PAN_PX, y * KEY_PAN_PX], [0, 0]));
  const arrows = event.shiftKey
    ? { ArrowLeft: pan(-1, 0), ArrowRight: pan(1, 0), ArrowUp: pan(0, -1), ArrowDown: pan(0, 1) }
    : { ArrowLeft: step(-1), ArrowRight: step(1), ArrowUp: choose(-1), ArrowDown: choose(1) };
  const action = {
    ...arrows,
    " ": togglePlay,
    Home: () => update({ time: 0 }),
    End: () => update({ time: run.end }),
    p: BUTTONS.previous,
    n: BUTTONS.next,
    "+": BUTTONS.in,
    "=": BUTTONS.in,
    "-": BUTTONS.out,
    0: BUTTONS.fit,
  }[event.key.length > 1 ? event.key : event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
}

function onTypedTime({ target }) {
  const time = parseTime(target.value, run.unit.name);
  if (!Number.isNaN(time)) return pauseAt(time);
  target.setCustomValidity("Type a time such as 12.5, 300ms, 20min or 2h.");
  target.reportValidity();
}

function fillChoices() {
  const add = (name, choices) => {
    for (const [text, value] of choices) element(name).append(new Option(text, value));
  };
  const [allSpeeds, usualSpeed] = speeds();
  const ofSpeeds = allSpeeds.map((speed) => [`${whole(speed)}×`, speed]);
  const ofClasses = run.classes.map((name, label) => [`Class ${name}`, label]);
  add("speed", ofSpeeds);
  add("colour", [[run.measure.title, "score"]]);
  if (ofClasses.length) add("colour", [["Classes known", "classes"], ...ofClasses]);
  add("client", [["None", -1], ...run.names.map((_, peer) => [titleOf(peer), peer])]);
  state.speed = usualSpeed;
  element("speed").value = usualSpeed;
}

function listen() {
  const on = (name, kind, listener) => element(name).addEventListener(kind, listener);
  for (const [name, action] of Object.entries(BUTTONS)) on(name, "click", action);
  for (const name of ["fleet", "time"]) on(name, "keydown", onKey);
  on("speed", "change", ({ target }) => show({ speed: Number(target.value) }));
  on("colour", "change", ({ target }) => update({ colour: target.value }));
  on("client", "change", ({ target }) => choosePeer(Number(target.value)));
  on("time", "input", ({ target }) => update({ time: Number(target.value) }));
  on("typed", "focus", () => state.isPlaying && pauseAt(state.time));
  on("typed", "change", onTypedTime);
  on("curve", "click", (event) => update({ time: timeOnCurve(event) }));
  on("hops", "click", ({ target }) => target.type === "button" && pauseAt(Number(target.value)));
  listenToGestures(update, showHover);
  addEventListener("hashchange", () => show(readAddress()));
  addEventListener("resize", () => show());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show());
}

fillChoices();
listen();
element("time").max = run.end;
element("fleet").style.aspectRatio = clamp(extent[0] / extent[1] || 1, 1.3, 1.7);
document.getElementById("replay").hidden = false;
show({ time: state.time, ...readAddress() });
