// When things happen: the events to step through, the idle stretches, and the speeds of play.

import { chosenClass, state, story } from "./state.js";
import {
  absences,
  absencesOf,
  countUpTo,
  curve,
  knowledge,
  links,
  messages,
  messagesOf,
  run,
  scores,
  scoresOf,
  sentTimes,
} from "./tables.js";

// These two are in real seconds.
const [PLAYING_S, LONGEST_IDLE_S] = [30, 0.8];

const inOrder = (...lists) =>
  Float64Array.from(
    [...lists, [0, run.end]]
      .flatMap((times) => Array.from(times ?? []))
      .filter((time) => time <= run.end),
  ).sort();
const timeAfter = (times, time) =>
  times[countUpTo(time, times.length, (index) => times[index])] ?? run.end;

const faultTimes = run.faults.flatMap(({ start, end }) => [start, end ?? run.end]);
const fleetTimes = inOrder(
  curve.time,
  faultTimes,
  links.start,
  links.end,
  absences.start,
  absences.end,
);
const busyTimes = inOrder(fleetTimes, sentTimes, messages.ended, knowledge.time);

/** List the times of the events that concern the chosen class and client. */
function eventTimes() {
  const [label, peer] = [chosenClass(), state.peer];
  const timesOf = (rows, ...columns) => columns.flatMap((times) => rows.map((row) => times[row]));
  if (label >= 0 && peer >= 0) {
    const { route, later } = story();
    return inOrder(timesOf([...route, ...later], knowledge.time));
  }
  if (label >= 0) return inOrder(knowledge.time.filter((_, row) => knowledge.label[row] === label));
  if (peer < 0) return fleetTimes;
  return inOrder(
    timesOf(messagesOf[peer], sentTimes, messages.ended),
    timesOf(absencesOf[peer], absences.start, absences.end),
    timesOf(scoresOf[peer], scores.time),
  );
}

export const nextEvent = () => timeAfter(eventTimes(), state.time);
export const previousEvent = () => eventTimes().findLast((time) => time < state.time) ?? 0;

/** Return a time as it is, or if it lies in a long idle stretch, a time near that stretch's end. */
export function pastIdleTime(time) {
  const margin = (LONGEST_IDLE_S / 2) * state.speed;
  return Math.max(time, timeAfter(busyTimes, time - margin) - margin);
}

/** List round speeds, and the one at which the busy stretches take about `PLAYING_S` to play. */
export function speeds() {
  const playingTime = (speed) =>
    busyTimes.reduce(
      (sum, time, index) =>
        sum + Math.min(LONGEST_IDLE_S, (time - busyTimes[index - 1] || 0) / speed),
      0,
    );
  const all = [];
  for (let power = -3; all.length < 9 || all.at(-1) < run.end / 5; power++) {
    all.push(...[1, 2, 5].map((step) => Number(`${step}e${power}`)));
  }
  const brisk = all.find((speed) => speed > run.end / 3000 && playingTime(speed) <= PLAYING_S);
  const slowest = Math.min(1, run.end / PLAYING_S);
  return [all, Math.max(brisk ?? all.at(-1), all.findLast((speed) => speed <= slowest) ?? 0)];
}
