// The replay in report.html. What is drawn depends only on the time, the speed and the choices, so
// seeking and playing show the same. Users' text is only ever set as textContent.

const element = (name) => document.getElementById(`replay-${name}`);
const run = JSON.parse(element("data").textContent);

const ARRAYS = {
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  float32: Float32Array,
  float64: Float64Array,
};
// These are points of viridis, which reads the same with any kind of colour blindness.
const SHADES = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];
const [BLUE, ORANGE, RED, INK] = ["#0072b2", "#e69f00", "#d55e00", "#222"];
// These three are in real seconds.
const [PLAYING_S, LEAST_FLIGHT_S, LONGEST_IDLE_S] = [30, 0.35, 0.8];
const [LISTED_MESSAGES, MOST_DRAWN_MESSAGES, KEY_STEPS] = [12, 4000, 100];
const CURVE_MARGIN = { left: 44, right: 8, top: 8, bottom: 20 };

function unpack([type, text]) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return new ARRAYS[type](bytes.buffer);
}

function table(name) {
  const columns = Object.entries(run.tables[name]);
  return Object.fromEntries(columns.map(([column, packed]) => [column, unpack(packed)]));
}

const [curve, positions, links, absences, scores, knowledge, messages] = [
  "curve",
  "positions",
  "links",
  "absences",
  "scores",
  "knowledge",
  "messages",
].map(table);
const sentTimes = messages.sent ?? [];

/** Count the rows up to a time, among `count` rows that are in order of `timeOf`. */
function countUpTo(time, count, timeOf) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (timeOf(middle) <= time) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Return the last of some rows that is no later than a time, if there is one. */
function latest(rows, times, time) {
  return rows[countUpTo(time, rows.length, (at) => times[rows[at]]) - 1];
}

function rowsByPeer(...columns) {
  const rows = run.names.map(() => []);
  for (let row = 0; row < (columns[0]?.length ?? 0); row++) {
    for (const peer of new Set(columns.map((column) => column[row]))) rows[peer].push(row);
  }
  return rows;
}

const positionsOf = rowsByPeer(positions.peer);
const scoresOf = rowsByPeer(scores.peer);
const absencesOf = rowsByPeer(absences.peer);
const knowledgeOf = rowsByPeer(knowledge.peer);
const messagesOf = rowsByPeer(messages.sender, messages.receiver);

function rangeOf(...columns) {
  let [low, high] = [Infinity, -Infinity];
  for (const column of columns) {
    for (const value of column) {
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  // An untrained model's R² can be far below 0, which would flatten the rest.
  if (high > -1) low = Math.max(low, -1);
  return low < high ? [low, high] : [0, 1];
}

const scoreRange = rangeOf(scores.score);
const curveRange = rangeOf(scores.score, curve.mean, curve.pooled, curve.isolated);
const [wide, high] = [positions.x, positions.y].map((axis) =>
  axis.reduce((most, value) => Math.max(most, value), 0),
);
const longestFlight = sentTimes.reduce(
  (most, sent, row) => Math.max(most, messages.arrived[row] - sent || 0),
  0,
);

// Something is to be seen at each of these times. A long gap between two of them is idle.
const busyTimes = Float64Array.from(
  [sentTimes, messages.arrived, knowledge.time, links.start, links.end, absences.start]
    .concat([absences.end, scores.time, [0, run.end]])
    .flatMap((times) => Array.from(times ?? []))
    .filter((time) => time <= run.end),
).sort();

function nextBusyTime(time) {
  return busyTimes[countUpTo(time, busyTimes.length, (at) => busyTimes[at])] ?? run.end;
}

/** List round speeds, and the one at which the busy stretches take about `PLAYING_S` to play. */
function speeds() {
  const playingTime = (speed) =>
    busyTimes.reduce(
      (sum, time, at) => sum + Math.min(LONGEST_IDLE_S, (time - busyTimes[at - 1] || 0) / speed),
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

const state = { time: 0, isPlaying: false, speed: 1, colour: "score", peer: -1, places: [] };

function scoreText(score) {
  if (Number.isNaN(score)) return "n/a";
  if (run.measure.percent) return `${(100 * score).toFixed(1)}%`;
  return score > -10 ? score.toFixed(3) : score.toPrecision(2);
}

const whole = (number) => (Number.isNaN(number) ? "n/a" : number.toLocaleString("en-US"));
const titleOf = (peer) => (peer < run.clients ? `Client ${run.names[peer]}` : "The aggregator");

function clock(time) {
  const units = [
    [86400, "days"],
    [3600, "h"],
    [60, "min"],
  ];
  const [scale, unit] = units.find(([size]) => run.end >= 10 * size) ?? [1, "s"];
  return `${(time / scale).toFixed(2)} ${unit}`;
}

function shade(share) {
  const place = Math.min(1, Math.max(0, share)) * (SHADES.length - 1);
  const below = Math.min(SHADES.length - 2, Math.floor(place));
  const mixed = SHADES[below].map(
    (low, at) => low + (place - below) * (SHADES[below + 1][at] - low),
  );
  return `rgb(${mixed.map(Math.round).join()})`;
}

/** Count the classes that a peer knows now: all of them, or just the chosen one. */
function knownBy(peer, label) {
  let count = 0;
  for (const row of knowledgeOf[peer]) {
    if (knowledge.time[row] > state.time) break;
    if (label < 0 || knowledge.label[row] === label) count += knowledge.known[row] ? 1 : -1;
  }
  return count;
}

function colourOf(peer) {
  if (state.colour === "classes") return shade(knownBy(peer, -1) / run.classes.length);
  if (state.colour !== "score") return knownBy(peer, Number(state.colour)) ? BLUE : "#fff";
  const score = scores.score[latest(scoresOf[peer], scores.time, state.time)];
  const [low, top] = scoreRange;
  return Number.isFinite(score) ? shade((score - low) / (top - low)) : "#fff";
}

const isNow = (start, end) => start <= state.time && state.time < (end ?? Infinity);
const isAway = (peer) =>
  absencesOf[peer].some((row) => isNow(absences.start[row], absences.end[row]));

/** Return a peer's place from 0 to 1, or nothing if it isn't on the map yet. */
function placeOf(peer) {
  const rows = positionsOf[peer];
  const count = countUpTo(state.time, rows.length, (at) => positions.time[rows[at]]);
  if (!count) return undefined;
  const [from, to] = [rows[count - 1], rows[count] ?? rows[count - 1]];
  const span = positions.time[to] - positions.time[from];
  const share = span ? (state.time - positions.time[from]) / span : 0;
  return [positions.x, positions.y].map((axis) => axis[from] + share * (axis[to] - axis[from]));
}

/** Clear a canvas, at the screen's own resolution, and return its pen and its size. */
function begin(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down) {
    Object.assign(canvas, { width: across, height: down });
  }
  const pen = canvas.getContext("2d");
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.clearRect(0, 0, width, height);
  pen.font = "11px system-ui, sans-serif";
  return [pen, width, height];
}

function stroke(pen, colour, width, segments, dashes = []) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: width });
  pen.setLineDash(dashes);
  pen.beginPath();
  for (const [first, ...rest] of segments) {
    pen.moveTo(...first);
    for (const point of rest) pen.lineTo(...point);
  }
  pen.stroke();
  pen.setLineDash([]);
}

const cross = ([x, y], size) => [
  [
    [x - size, y - size],
    [x + size, y + size],
  ],
  [
    [x - size, y + size],
    [x + size, y - size],
  ],
];

function drawFleet() {
  const [pen, width, height] = begin(element("fleet"));
  const radius = Math.max(2.5, Math.min(11, (0.13 * width) / Math.sqrt(run.names.length)));
  const room = 4 * radius + 8;
  const scale = Math.min((width - room) / (wide || 1), (height - room) / (high || 1));
  state.places = run.names.map((_, peer) => {
    const [x, y] = placeOf(peer) ?? [Number.NaN, Number.NaN];
    return [width / 2 + scale * (x - wide / 2), height / 2 - scale * (y - high / 2)];
  });
  const [usual, chosen] = [[], []];
  links.one.forEach((one, row) => {
    if (!isNow(links.start[row], links.end[row])) return;
    const isChosen = one === state.peer || links.other[row] === state.peer;
    (isChosen ? chosen : usual).push([state.places[one], state.places[links.other[row]]]);
  });
  stroke(pen, usual.length > 500 ? "#ddd" : "#bbb", 1, usual);
  stroke(pen, ORANGE, 2, chosen);
  drawMessages(pen, Math.max(1.2, radius / 4));
  state.places.forEach((place, peer) => {
    drawPeer(pen, peer, place, radius);
  });
}

function drawPeer(pen, peer, [x, y], radius) {
  if (isAway(peer)) {
    stroke(pen, INK, radius / 3, cross([x, y], 0.8 * radius));
  } else {
    Object.assign(pen, { fillStyle: colourOf(peer), strokeStyle: INK, lineWidth: radius / 10 });
    pen.beginPath();
    if (peer < run.clients) pen.arc(x, y, radius, 0, 2 * Math.PI);
    else pen.rect(x - radius, y - radius, 2 * radius, 2 * radius);
    pen.fill();
    pen.stroke();
  }
  if (peer === state.peer) {
    Object.assign(pen, { strokeStyle: ORANGE, lineWidth: 3 });
    pen.beginPath();
    pen.arc(x, y, radius + 4, 0, 2 * Math.PI);
    pen.stroke();
  }
}

function drawMessages(pen, size) {
  const least = LEAST_FLIGHT_S * state.speed;
  const count = (time) => countUpTo(time, sentTimes.length, (row) => sentTimes[row]);
  const [first, end] = [count(state.time - Math.max(least, longestFlight)), count(state.time)];
  // The stride is a power of two, so that the same messages stay in view from frame to frame.
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2((end - first) / MOST_DRAWN_MESSAGES)));
  const failures = [];
  pen.fillStyle = INK;
  for (let row = stride * Math.ceil(first / stride); row < end; row += stride) {
    const flight = messages.arrived[row] - sentTimes[row];
    const share = (state.time - sentTimes[row]) / Math.max(least, flight || 0);
    if (share >= 1) continue;
    const [from, to] = [state.places[messages.sender[row]], state.places[messages.receiver[row]]];
    const fate = run.labels.fate[messages.fate[row]];
    const reach = fate === "over budget" ? 0.2 : Number.isNaN(flight) ? 0.5 : 1;
    const [x, y] = from.map((start, axis) => start + share * reach * (to[axis] - start));
    if (fate === "delivered" || fate === "in flight") {
      pen.fillRect(x - size, y - size, 2 * size, 2 * size);
    } else {
      failures.push(...cross([x, y], 1.5 * size));
    }
  }
  stroke(pen, RED, 0.7 * size, failures);
}

function drawCurve() {
  const [pen, width, height] = begin(element("curve"));
  const { left, right, top, bottom } = CURVE_MARGIN;
  const [low, most] = curveRange;
  const x = (time) => left + (width - left - right) * Math.min(1, time / (run.end || 1));
  const y = (share) =>
    top + ((height - top - bottom) * (most - Math.max(low, share))) / (most - low);
  const line = (rows, times, values) =>
    rows
      .filter((row) => Number.isFinite(values[row]))
      .map((row) => [x(times[row]), y(values[row])]);
  pen.fillStyle = "#0000000f";
  for (const { start, end } of run.faults) {
    pen.fillRect(x(start), top, x(end ?? run.end) - x(start), y(low) - top);
  }
  Object.assign(pen, { fillStyle: INK, textAlign: "right", textBaseline: "middle" });
  for (const share of [low, (low + most) / 2, most])
    pen.fillText(scoreText(share), left - 4, y(share));
  pen.fillText(clock(run.end), width - right, height - 8);
  pen.fillText("0", left + 3, height - 8);
  const rows = [...curve.time.keys()];
  const own = line(scoresOf[state.peer] ?? [], scores.time, scores.score);
  for (const [colour, thickness, points, dashes] of [
    [INK, 1, line(rows, curve.time, curve.pooled), [5, 3]],
    ["#666", 1.5, line(rows, curve.time, curve.isolated), [1.5, 3]],
    [BLUE, 2, line(rows, curve.time, curve.mean)],
    [ORANGE, 1.5, own],
    [RED, 1, curveRange.map((share) => [x(state.time), y(share)])],
  ]) {
    if (points.length) stroke(pen, colour, thickness, [points], dashes);
  }
  pen.fillStyle = ORANGE;
  for (const [across, down] of own) pen.fillRect(across - 2, down - 2, 4, 4);
}

function describeFleet() {
  const row = latest([...curve.time.keys()], curve.time, state.time);
  const parts = [`At ${clock(state.time)}`];
  if (row !== undefined) {
    parts.push(
      `mean ${run.measure.name} ${scoreText(curve.mean[row])}`,
      `pooled ${scoreText(curve.pooled[row])}`,
    );
  }
  if (state.colour >= 0) {
    const peers = [...run.names.keys()].slice(0, run.clients);
    const count = peers.filter((peer) => knownBy(peer, Number(state.colour))).length;
    parts.push(`${count} of ${run.clients} know class ${run.classes[state.colour]}`);
  }
  const faults = run.faults.filter(({ start, end }) => isNow(start, end));
  return `${[...parts, ...faults.map(({ what }) => what)].join("; ")}.`;
}

function describePeer(peer) {
  if (peer < 0) return "Click a client, or choose one above, for its curve and its messages.";
  const title = titleOf(peer) + (isAway(peer) ? ", now down or offline" : "");
  const row = latest(scoresOf[peer], scores.time, state.time);
  if (row === undefined) return `${title}, not tested so far.`;
  const classes = scores.classes ? `; ${whole(scores.classes[row])} classes` : "";
  return (
    `${title}, as tested at ${clock(scores.time[row])}: ${run.measure.name} ` +
    `${scoreText(scores.score[row])}${classes}; ${whole(scores.bytes_sent[row])} bytes sent` +
    `; ${whole(scores.bytes_received[row])} received.`
  );
}

function listMessages(peer) {
  const rows = messagesOf[peer] ?? [];
  const count = countUpTo(state.time, rows.length, (at) => sentTimes[rows[at]]);
  const lines = rows.slice(Math.max(0, count - LISTED_MESSAGES), count).map((row) => {
    const [sender, receiver] = [messages.sender[row], messages.receiver[row]];
    const other = sender === peer ? `to ${run.names[receiver]}` : `from ${run.names[sender]}`;
    const line = document.createElement("tr");
    for (const text of [
      sentTimes[row].toFixed(3),
      sender === receiver ? "to all" : other,
      run.labels.kind[messages.kind[row]],
      whole(messages.bytes[row]),
      run.labels.fate[messages.fate[row]],
    ]) {
      line.insertCell().textContent = text;
    }
    return line;
  });
  element("messages").hidden = !lines.length;
  element("messages").tBodies[0].replaceChildren(...lines.reverse());
}

function showKey() {
  const isOneClass = state.colour >= 0;
  const [low, top] = {
    score: [`White is untested. ${scoreText(scoreRange[0])}`, scoreText(scoreRange[1])],
    classes: ["No class", `All ${run.classes.length}`],
  }[state.colour] ?? ["A filled client knows the class, and a white one doesn't.", ""];
  element("low").textContent = low;
  element("high").textContent = top;
  const shades = [0, 0.25, 0.5, 0.75, 1].map(shade).join();
  element("scale").style.background = isOneClass ? "" : `linear-gradient(to right, ${shades})`;
}

function update(changes) {
  Object.assign(state, changes);
  state.time = Math.min(run.end, Math.max(0, state.time));
  element("play").textContent = state.isPlaying ? "Pause" : "Play";
  element("time").value = state.time;
  element("time").ariaValueText = clock(state.time);
  element("client").value = state.peer;
  element("status").textContent = describeFleet();
  element("details").textContent = describePeer(state.peer);
  listMessages(state.peer);
  showKey();
  drawFleet();
  drawCurve();
}

let frameRequest = 0;

function playFrom(before) {
  frameRequest = requestAnimationFrame((now) => {
    // A hidden tab gets no frames, and must not jump ahead when it is shown again.
    let time = state.time + Math.min(0.2, Math.max(0, now - before) / 1000) * state.speed;
    const margin = (LONGEST_IDLE_S / 2) * state.speed;
    const next = nextBusyTime(time - margin);
    if (element("skip").checked && next > time + margin) time = next - margin;
    update({ time, isPlaying: time < run.end });
    if (state.isPlaying) playFrom(now);
  });
}

function togglePlay() {
  cancelAnimationFrame(frameRequest);
  update({ isPlaying: !state.isPlaying, time: state.time < run.end ? state.time : 0 });
  if (state.isPlaying) playFrom(performance.now());
}

function onKey(event) {
  const count = run.names.length + 1;
  const step = (by) => () => update({ time: state.time + (by * run.end) / KEY_STEPS });
  const choose = (by) => () => update({ peer: ((state.peer + 1 + by + count) % count) - 1 });
  const action = {
    " ": togglePlay,
    ArrowLeft: step(-1),
    ArrowRight: step(1),
    Home: step(-KEY_STEPS),
    End: () => update({ time: run.end }),
    ArrowUp: choose(-1),
    ArrowDown: choose(1),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

function onFleetClick({ offsetX, offsetY }) {
  const distances = state.places.map(([x, y]) => Math.hypot(x - offsetX, y - offsetY));
  const least = Math.min(...distances.filter((distance) => distance < 24));
  update({ peer: distances.indexOf(least) });
}

function onCurveClick({ offsetX, target }) {
  const { left, right } = CURVE_MARGIN;
  update({ time: (run.end * (offsetX - left)) / (target.clientWidth - left - right) });
}

function addChoices(name, key, choices, read) {
  element(name).append(...choices.map(([text, value]) => new Option(text, value)));
  element(name).value = state[key];
  element(name).addEventListener("change", ({ target }) => update({ [key]: read(target.value) }));
}

function start() {
  const [allSpeeds, usualSpeed] = speeds();
  state.speed = usualSpeed;
  const ofClasses = run.classes.map((name, label) => [`Class ${name}`, label]);
  const colours = [
    [run.measure.title, "score"],
    ...(ofClasses.length ? [["Classes known", "classes"]] : []),
  ];
  const peers = run.names.map((_, peer) => [titleOf(peer), peer]);
  addChoices(
    "speed",
    "speed",
    allSpeeds.map((speed) => [`${whole(speed)}×`, speed]),
    Number,
  );
  addChoices("colour", "colour", [...colours, ...ofClasses], String);
  addChoices("client", "peer", [["None", -1], ...peers], Number);
  element("time").max = run.end;
  element("time").addEventListener("input", ({ target }) => update({ time: Number(target.value) }));
  element("play").addEventListener("click", togglePlay);
  element("fleet").addEventListener("click", onFleetClick);
  element("curve").addEventListener("click", onCurveClick);
  for (const name of ["fleet", "time"]) element(name).addEventListener("keydown", onKey);
  addEventListener("resize", () => update({}));
  document.getElementById("replay").hidden = false;
  update({});
}

start();
