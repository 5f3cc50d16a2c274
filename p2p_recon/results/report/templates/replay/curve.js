// The scores against time, with the chosen client's own.

import { begin, stroke, theme } from "./canvas.js";
import { state } from "./state.js";
import { clamp, curve, element, outages, rangeOf, run, scores, scoresOf } from "./tables.js";
import { clock, scoreText } from "./text.js";

const PADDING = { left: 52, right: 8, top: 8, bottom: 24 };
const curveRange = rangeOf(scores.score, curve.mean, curve.pooled, curve.isolated);

/** Split rows into the runs that may be joined by a line. */
function unbroken(rows, values, leadsTo) {
  const runs = [];
  rows.forEach((row, index) => {
    if (!Number.isFinite(values[row])) return;
    const before = rows[index - 1];
    if (Number.isFinite(values[before]) && leadsTo(before, row)) runs.at(-1).push(row);
    else runs.push([row]);
  });
  return runs;
}

const isNextTest = (before, row) =>
  run.endings[scores.ending[before]] === "ran on" && scores.time[row] <= scores.until[before];

const hasNoOutage = (before, row) =>
  !outages.start.some((start) => curve.time[before] < start && start <= curve.time[row]);

export function drawCurve() {
  const [pen, width, height] = begin(element("curve"));
  const [{ left, right, top, bottom }, [low, most]] = [PADDING, curveRange];
  const x = (time) => left + (width - left - right) * clamp(time / (run.end || 1), 0, 1);
  const y = (score) =>
    top + ((height - top - bottom) * (most - Math.max(low, score))) / (most - low);
  const lines = (rows, times, values, leadsTo = () => true) =>
    unbroken(rows, values, leadsTo).map((own) => own.map((row) => [x(times[row]), y(values[row])]));
  Object.assign(pen, { fillStyle: theme.ink, globalAlpha: 0.08 });
  for (const { start, end } of run.faults) {
    const isInstant = start === end;
    pen.globalAlpha = isInstant ? 0.4 : 0.08;
    pen.fillRect(x(start), top, isInstant ? 1.5 : x(end ?? run.end) - x(start), y(low) - top);
  }
  Object.assign(pen, { globalAlpha: 1, textAlign: "right", textBaseline: "middle" });
  for (const score of [low, (low + most) / 2, most]) {
    pen.fillText(scoreText(score), left - 4, y(score));
  }
  pen.fillText(clock(run.end), width - right, height - 7);
  pen.fillText("0", left + 3, height - 7);
  const rows = [...curve.time.keys()];
  const own = lines(scoresOf[state.peer] ?? [], scores.time, scores.score, isNextTest);
  stroke(pen, theme.ink, 1, lines(rows, curve.time, curve.pooled), [5, 3]);
  stroke(pen, theme.muted, 1.5, lines(rows, curve.time, curve.isolated, hasNoOutage), [1.5, 3]);
  stroke(pen, theme.mean, 2, lines(rows, curve.time, curve.mean, hasNoOutage));
  stroke(pen, theme.chosen, 1.5, own);
  stroke(pen, theme.muted, 1, [curveRange.map((score) => [x(state.time), y(score)])]);
  pen.fillStyle = theme.chosen;
  for (const [across, down] of own.flat()) pen.fillRect(across - 2, down - 2, 4, 4);
}

export function timeOnCurve({ offsetX, target }) {
  const { left, right } = PADDING;
  return (run.end * (offsetX - left)) / (target.clientWidth - left - right);
}
