// The reader's choices, and what held in the run at the chosen time.

import {
  absences,
  absencesOf,
  countUpTo,
  knowledge,
  knowledgeOf,
  latest,
  positions,
  positionsOf,
  run,
  scores,
  scoresOf,
} from "./tables.js";

/** `colour` is "score", "classes" or a class's number. `x` and `y` are the middle of the view. */
export const OPENING = { time: run.opening, colour: "score", peer: -1, zoom: 1, x: 0, y: 0 };
export const state = { ...OPENING, isPlaying: false, speed: 1 };

export const chosenClass = () => (state.colour >= 0 ? Number(state.colour) : -1);
export const isNow = (start, end) => start <= state.time && state.time < (end ?? Infinity);
export const isAway = (peer) =>
  absencesOf[peer].some((row) => isNow(absences.start[row], absences.end[row]));

const tracedPeers = run.trace?.peers && new Set(run.trace.peers);
export const isTracedPeer = (peer) => !tracedPeers || tracedPeers.has(peer);
export const isTracedNow = () => !run.trace || isNow(run.trace.start, run.trace.end);

export const lastTest = (peer) => latest(scoresOf[peer], scores.time, state.time);

/** Return a client's score, or NaN if its last test no longer speaks for it. */
export function freshScore(peer) {
  const row = lastTest(peer);
  return state.time < scores.until[row] ? scores.score[row] : Number.NaN;
}

export const isGain = (row) => run.events[knowledge.event[row]] !== "forgot";

/** Count the classes that a peer knows now: all of them, or just one. */
export function knownBy(peer, label) {
  let count = 0;
  for (const row of knowledgeOf[peer]) {
    if (knowledge.time[row] > state.time) break;
    if (label < 0 || knowledge.label[row] === label) count += isGain(row) ? 1 : -1;
  }
  return count;
}

/** List the rows of knowledge that brought the chosen class to the chosen peer, and later ones. */
export function story() {
  const label = chosenClass();
  const own = (knowledgeOf[state.peer] ?? []).filter((row) => knowledge.label[row] === label);
  const route = [];
  for (let row = own[0]; row >= 0; row = knowledge.previous[row]) route.unshift(row);
  return { route, later: own.slice(1) };
}

export const isHop = (row) => knowledge.source[row] !== knowledge.peer[row];

/** Return a peer's place from 0 to 1, which is NaN if it isn't on the map yet. */
export function placeOf(peer) {
  const rows = positionsOf[peer];
  const count = countUpTo(state.time, rows.length, (index) => positions.time[rows[index]]);
  if (!count) return [Number.NaN, Number.NaN];
  const [from, to] = [rows[count - 1], rows[count] ?? rows[count - 1]];
  const span = positions.time[to] - positions.time[from];
  const share = span ? (state.time - positions.time[from]) / span : 0;
  return [positions.x, positions.y].map((axis) => axis[from] + share * (axis[to] - axis[from]));
}
