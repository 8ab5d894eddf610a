// Prompts and completions reach the page only as text nodes, never as markup.
"use strict";
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const COLOURS = ["#2f6fde", "#e07b1a", "#2e9e5b", "#c8449b", "#7a5bd6", "#14a0b0", "#8a8f98"];
const colour = (index) => COLOURS[index % COLOURS.length];
// These come first, so that they keep their colours. Any other role's time follows them.
const PHASES = ["rollout", "reference", "update", "sync", "reward", "data"];
const NOT_PHASES = ["step", "tokens_per_s", "validation"];
const TITLES = {
  "reward/mean": "Reward",
  "val/reward": "Validation",
  "reward/failed": "Failed episodes",
  "val/failed": "Failed in validation",
  "reward/unscored": "Unscored episodes",
  "loss": "Loss",
  "val/loss": "Validation loss",
  "distill/kl": "KL to the teacher",
  "kl": "KL",
  "entropy": "Entropy",
  "length/mean": "Length",
  "length/observed": "Observation tokens",
  "length/truncated": "Truncated",
  "env/turns": "Turns",
  "env/errors": "Failed calls",
  "env/timeouts": "Timeouts",
  "groups/constant": "Constant groups",
  "mismatch/mean_abs": "Mismatch",
  "grad_norm": "Grad norm",
  "time/step": "Step time",
};
// These get a chart only in a run in which they happened.
const MISHAPS = ["reward/failed", "val/failed", "reward/unscored"];

function make(tag, attributes, ...children) {
  const drawn = ["svg", "line", "polyline", "circle", "text"].includes(tag);
  const node = document.createElementNS(`http://www.w3.org/${drawn ? "2000/svg" : "1999/xhtml"}`, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

const key = (index) => make("span", { class: "key", style: `background: ${colour(index)}` });
const note = (text) => make("span", { class: "note" }, text);
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / (values.length || 1);

function number(value) {
  if (value === null) return "none";
  if (value && Math.abs(value) < 1e-3) return value.toExponential(1);
  return String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

function heading(run, index) {
  const time = run.seconds < 5400 ? `${number(run.seconds / 60)} min` : `${number(run.seconds / 3600)} h`;
  const facts = [run.model, `${run.steps} steps in ${time}`];
  for (const name of ["reward", "loss"]) {
    const curve = run.curves[`val/${name}`] ?? [];
    if (curve.length > 1) facts.push(`validation ${name} ${number(curve[0][1])} → ${number(curve.at(-1)[1])}`);
  }
  const title = make("h1", {}, runs.length > 1 ? key(index) : null, run.name);
  return [title, make("p", { class: "note" }, facts.filter(Boolean).join(" · "))];
}

function chart(metric, title) {
  const curves = runs.map((run) => run.curves[metric] ?? []);
  const values = curves.flat().map((point) => point[1]);
  if (!values.length || (MISHAPS.includes(metric) && !values.some(Boolean))) return null;
  const last = Math.max(1, ...runs.map((run) => run.steps));
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (low === high) [low, high] = [Math.min(low, 0), Math.max(high, 0) || 1];
  const ticks = [low, (low + high) / 2, high];
  // Room for the longest label, or it would lose its minus sign.
  const left = Math.max(48, ...ticks.map((value) => 6 + 8 * number(value).length));
  const [right, top, bottom] = [272, 8, 110];
  const x = (step) => left + (step / last) * (right - left);
  const y = (value) => bottom - ((value - low) / (high - low)) * (bottom - top);
  const svg = make("svg", { viewBox: "0 0 280 130", role: "img", "aria-label": title });
  for (const value of ticks) {
    svg.append(
      make("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      make("text", { x: left - 5, y: y(value) + 3, "text-anchor": "end" }, number(value)),
    );
  }
  svg.append(
    make("text", { x: left, y: 126 }, "0"),
    make("text", { x: right, y: 126, "text-anchor": "end" }, `step ${last}`),
  );
  curves.forEach((curve, index) => {
    const points = curve.map(([step, value]) => [x(step), y(value)]);
    const dashes = index % 2 ? "5 3" : "none"; // Dashes keep both curves visible where they overlap.
    svg.append(make("polyline", { points: points.join(" "), stroke: colour(index), "stroke-dasharray": dashes }));
    if (points.length > 12) return;
    svg.append(...points.map(([cx, cy]) => make("circle", { cx, cy, r: 2.5, fill: colour(index) })));
  });
  const readout = note("");
  const show = (step) => {
    const gap = (point) => Math.abs(point[0] - step);
    const near = curves.filter((c) => c.length).map((c) => c.reduce((a, b) => (gap(b) < gap(a) ? b : a)));
    readout.textContent = `${step < last ? `step ${near[0][0]}: ` : ""}${near.map((p) => number(p[1])).join(", ")}`;
  };
  svg.onpointermove = (event) => show(((event.offsetX * 280) / svg.clientWidth - left) / (right - left) * last);
  svg.onpointerleave = () => show(last);
  show(last);
  return make("div", { class: "card", "data-metric": metric }, make("h3", {}, title, readout), svg);
}

const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];

function mainCharts() {
  const parts = (prefix, title) => {
    const own = metrics.filter((m) => m.startsWith(prefix) && !(m in TITLES));
    // A single part would only repeat the total's chart.
    return own.length > 1 ? own.map((m) => [m, `${title}: ${m.slice(prefix.length)}`]) : [];
  };
  const [reward, validation, ...rest] = Object.entries(TITLES);
  const all = [reward, ...parts("reward/", "Reward"), validation, ...parts("val/reward/", "Validation")];
  const sources = metrics.filter((m) => /^source\/.*\/reward$/.test(m)).map((m) => [m, `Reward: ${m.slice(7, -7)}`]);
  all.push(...sources, ...parts("val/source/", "Validation"), ...rest);
  return all;
}

const charts = (titled) => titled.map(([metric, title]) => chart(metric, title)).filter(Boolean);

function differences() {
  const keys = Object.keys(runs[0].settings);
  if (!keys.length) return note("None.");
  const row = (name) => make("tr", {}, make("th", {}, name), runs.map((run) => make("td", {}, make("pre", {}, run.settings[name]))));
  const names = runs.map((run, index) => make("th", {}, key(index), run.name));
  return make("table", {}, make("tr", {}, make("th", {}), names), keys.map(row));
}

function failures(run) {
  const start = runs.length > 1 ? `${run.name}: ` : "";
  const cards = run.failures.map(({ kind, count, cause, effect, row, step, last, traceback }) => {
    const steps = last > step ? `Steps ${step} to ${last}` : `Step ${step}`;
    const fate = row === null ? effect : `The episode ${effect}. The first was on row ${row}`;
    return make("div", { class: "card failure" },
      make("div", {}, make("b", {}, `${start}${count} × `), kind), note(`${steps}. ${fate}:`), make("pre", {}, traceback || cause));
  });
  return run.other_failures ? [...cards, note(`${start}${run.other_failures} more, of other kinds, are in failures.jsonl.`)] : cards;
}

function phases(run) {
  const timed = Object.keys(run.curves).filter((name) => name.startsWith("time/")).map((name) => name.slice(5));
  const names = [...new Set([...PHASES, ...timed])].filter((name) => !NOT_PHASES.includes(name));
  const seconds = names.map((phase) => mean((run.curves[`time/${phase}`] ?? []).map((point) => point[1])));
  const total = seconds.reduce((sum, value) => sum + value) || 1;
  const piece = (value, i) => make("span", { style: `width: ${(100 * value) / total}%; background: ${colour(i)}` });
  return make("div", { class: "card" },
    runs.length > 1 ? make("h3", {}, run.name) : null,
    make("div", { class: "bar" }, seconds.map(piece)),
    make("div", { class: "legend" }, names.map((name, i) => make("span", {}, key(i), `${name} ${seconds[i].toFixed(2)}`))),
  );
}

const SPEAKERS = { assistant: "Model", system: "System", user: "Environment", reset: "Environment, in the prompt", tool: "Tool" };

function context({ tokens, images, text }) {
  const seen = images.length ? `, with image${images.length > 1 ? "s" : ""} ${images.join(", ")}` : ", with no image";
  const summary = note(`It saw ${tokens} tokens${seen}`);
  return text ? make("details", { class: "saw" }, make("summary", {}, summary), make("pre", {}, text)) : make("div", { class: "saw" }, summary);
}

function turn({ role, name, parts, saw, reward, advantage }, trained, hasSeveralTurns) {
  const shown = parts.map((part) => {
    if ("text" in part) return make("pre", {}, part.text);
    const numbered = Number.isInteger(part.number) ? `Image ${part.number},` : "Image";
    const size = `${numbered} of ${part.size.join(" × ")}`;
    if (!part.image) return make("div", {}, note(size));
    const label = Number.isInteger(part.number) ? note(`Image ${part.number}`) : null;
    return make("div", { class: "media" }, make("img", { src: `data:image/jpeg;base64,${part.image}`, alt: size, title: size }), label);
  });
  const mark = trained && role === "assistant";
  const facts = [[SPEAKERS[role], name].filter(Boolean).join(" ")];
  if (mark) facts.push("trained");
  if (hasSeveralTurns && Number.isFinite(reward)) facts.push(`reward ${number(reward)}`);
  if (hasSeveralTurns && Number.isFinite(advantage)) facts.push(`advantage ${number(advantage)}`);
  return make("div", { class: mark ? "turn trained" : "turn" }, note(facts.join(", ")), saw ? context(saw) : null, shown);
}

function completion(done, standing) {
  const parts = Object.entries(done.reward_parts);
  const facts = parts.length > 1 ? parts.map(([name, value]) => `${name} ${number(value)}`) : [];
  if (done.truncated) facts.push("truncated");
  if (done.failure) facts.push(`failed in ${done.failure}`);
  else if (!done.text.trim()) facts.push("empty");
  const hasSeveralTurns = done.conversation?.filter((said) => said.role === "assistant").length > 1;
  const body = done.conversation?.map((said) => turn(said, done.trained, hasSeveralTurns)) ?? make("pre", {}, done.text);
  const tone = standing > 0 ? "better" : standing < 0 ? "worse" : "";
  const title = done.advantage === null ? "" : `Its advantage is ${number(done.advantage)}`;
  return make("div", { class: "completion" },
    make("span", { class: `reward ${tone}`, title }, note("reward "), number(done.reward)),
    make("div", {}, body, facts.length ? note(`(${facts.join(", ")})`) : null),
  );
}

function group(sample, ...right) {
  const picture = (jpeg) => make("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: `Row ${sample.row}` });
  const left = make("div", {},
    sample.media.map((item) => make("div", { class: item.length > 1 ? "media frames" : "media" }, item.map(picture))),
    make("h3", {}, `Prompt, row ${sample.row}`), make("pre", { class: "prompt" }, sample.prompt),
    sample.answer === null ? null : [make("h3", {}, "Answer"), make("pre", {}, sample.answer)],
  );
  return make("div", { class: "card group" }, left, make("div", {}, ...right));
}

function trainingGroups(steps, step) {
  return steps[step].map((sample) =>
    group(sample, make("h3", {}, "Completions, by reward"), sample.completions.map((c) => completion(c, c.advantage))));
}

function validationPairs(steps, step) {
  const first = Object.keys(steps)[0];
  const score = (sample) => mean(sample.completions.map((done) => done.reward ?? 0));
  return steps[step].map((after) => {
    const before = first === step ? null : steps[first].find((sample) => sample.row === after.row);
    const side = (at, sample, standing) =>
      [make("h3", {}, at === "0" ? "Before training" : `After step ${at}`), ...sample.completions.map((c) => completion(c, standing))];
    return group(after, before ? side(first, before, 0) : null, side(step, after, before ? score(after) - score(before) : 0));
  });
}

function browser(id, kind, render) {
  const [runChoice, stepChoice] = [byId(`${id}-run`), byId(`${id}-step`)];
  runChoice.append(...runs.map((run, index) => make("option", { value: index }, run.name)));
  runChoice.parentNode.hidden = runs.length === 1;
  stepChoice.onchange = () => {
    const steps = runs[runChoice.value][kind];
    byId(id).replaceChildren(...(stepChoice.value ? render(steps, stepChoice.value) : [note("None yet.")]));
  };
  runChoice.onchange = () => {
    const [steps, chosen] = [Object.keys(runs[runChoice.value][kind]), stepChoice.value];
    stepChoice.replaceChildren(...steps.map((step) => make("option", {}, step)));
    stepChoice.value = steps.includes(chosen) ? chosen : steps.at(-1);
    stepChoice.onchange();
  };
  runChoice.onchange();
}

byId("runs").append(...runs.flatMap(heading));
byId("warnings").append(...runs.flatMap((run) => run.warnings.map(({ step, text }) =>
  make("div", { class: "card warning" }, make("b", {}, `${runs.length > 1 ? `${run.name}, step` : "Step"} ${step}: `), text))));
byId("differences").hidden = runs.length === 1;
byId("settings").append(differences());
const main = new Map(mainCharts());
byId("curves").append(...charts([...main]));
byId("more").addEventListener("toggle", () => {
  byId("other-curves").append(...charts(metrics.filter((m) => !main.has(m)).sort().map((m) => [m, m])));
}, { once: true });
byId("failures").hidden = !runs.some((run) => run.failures.length);
byId("failures").append(...runs.flatMap(failures));
byId("phases").append(...runs.map(phases));
byId("before-after").hidden = !runs.some((run) => Object.keys(run.validation).length);
browser("validation", "validation", validationPairs);
browser("groups", "train", trainingGroups);
