// The memory pool: its total, a chart over time, and each model with its button.

import { command, readMemory } from "./api.js";
import { byId, element, messageOf, setText, shape } from "./dom.js";

/**
 * @import { Memory, ModelMemory } from "./api.js"
 * @typedef {{key: string, style: string, label: string, bytes: number}} Layer
 * @typedef {{at: number, limit: number, total: number, layers: Map<string, Layer>}} Sample
 */

const POLL_MS = 1000;
const MIN_SPAN_MS = 20_000;
const MAX_SPAN_MS = 180_000;
/** Samples further apart are not joined: the tab was hidden, or the server away. */
const GAP_MS = 5000;
/** A limit this many times the peak would flatten the chart, and is only named. */
const FAR_LIMIT = 3;
const MARGIN = { top: 20, bottom: 22, left: 54 };
const COLOURS = 8;

const chart = byId("chart", SVGSVGElement);
const list = byId("models", HTMLElement);
const errorLine = byId("pool-error", HTMLElement);

/** @type {Sample[]} */
let samples = [];
/** @type {Map<string, Row>} */
const rows = new Map();
/** @type {Map<string, string>} */
const colours = new Map();

/** @param {() => Promise<void>} onModelsChanged Called when one comes, goes, sleeps or wakes. */
export async function startPool(onModelsChanged) {
  new ResizeObserver(drawChart).observe(chart);
  let known;
  for (;;) {
    try {
      if (!document.hidden) {
        const memory = await readMemory();
        show(memory);
        const states = JSON.stringify(memory.models.map(({ name, state }) => [name, state]));
        if (states !== known) await onModelsChanged();
        known = states;
        setText(errorLine, "");
      }
    } catch (error) {
      setText(errorLine, messageOf(error));
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** @param {Memory} memory */
function show({ limit_bytes: limit, committed_bytes: committed, ...memory }) {
  // The name of a model that is leaving may already belong to a new one.
  const leaving = memory.unloading.map((model) => ({
    ...model,
    name: `${model.name} (unloaded)`,
    state: "finishing",
  }));
  const models = [...memory.models, ...leaving];
  setText(byId("committed", HTMLElement), formatBytes(committed));
  setText(byId("limit", HTMLElement), `of ${formatBytes(limit)}`);
  byId("share", HTMLElement).style.width = `${Math.min(100, (100 * committed) / limit)}%`;
  showRows(models);

  const at = Date.now();
  const layers = layersOf(models, committed);
  samples = samples.filter((sample) => at - sample.at <= MAX_SPAN_MS);
  samples.push({
    at,
    limit,
    total: sum(layers.map(({ bytes }) => bytes)),
    layers: new Map(layers.map((layer) => [layer.key, layer])),
  });
  drawChart();
}

/** @param {ModelMemory[]} models */
function showRows(models) {
  for (const [name, row] of rows) {
    if (models.some((model) => model.name === name)) continue;
    row.element.remove();
    rows.delete(name);
  }
  for (const model of models) {
    const row = rows.get(model.name) ?? new Row(model);
    rows.set(model.name, row);
    row.update(model);
    if (!row.element.isConnected) list.append(row.element);
  }
}

/** A model in the list. It outlives the polls, so that its button keeps the focus. */
class Row {
  #model;
  #busy = false;
  #state = element("span", { class: "state" });
  #holdings = element("p", { class: "holdings" });
  #button = element("button", { type: "button" });
  #error = element("p", { class: "error", role: "alert" });

  /** @param {ModelMemory} model */
  constructor(model) {
    this.#model = model;
    this.#button.addEventListener("click", () => this.#toggle());
    this.element = element("li", { class: colourOf(model.name) }, [
      element("i", { class: "swatch weights" }),
      element("p", { class: "name" }, [model.name, this.#state]),
      this.#holdings,
      this.#button,
      this.#error,
    ]);
  }

  /** @param {ModelMemory} model */
  update(model) {
    if (model.state !== this.#model.state) setText(this.#error, "");
    this.#model = model;
    const holdings = [
      model.weight_bytes && `${formatBytes(model.weight_bytes)} weights`,
      model.cache_bytes && `${formatBytes(model.cache_bytes)} cache`,
      model.host_bytes && `${formatBytes(model.host_bytes)} on the host`,
    ];
    const [action, underway] = model.state === "awake" ? ["Sleep", "falling asleep"] : ["Wake", "waking"];
    this.element.dataset.state = model.state;
    setText(this.#state, this.#busy ? underway : model.pinned ? "pinned" : model.state);
    setText(this.#holdings, holdings.filter(Boolean).join(" · ") || "Holds no memory");
    setText(this.#button, action);
    this.#button.hidden = Boolean(model.pinned) || model.state === "finishing";
    this.#button.setAttribute("aria-label", `${action} ${model.name}`);
    this.#button.setAttribute("aria-disabled", String(this.#busy));
  }

  async #toggle() {
    if (this.#busy) return;
    this.#busy = true;
    this.update(this.#model);
    setText(this.#error, "");
    try {
      await command(this.#model.state === "awake" ? "sleep" : "wake", this.#model.name);
      show(await readMemory());
    } catch (error) {
      setText(this.#error, messageOf(error));
    }
    this.#busy = false;
    this.update(this.#model);
  }
}

/**
 * @param {ModelMemory[]} models
 * @param {number} committed
 * @returns {Layer[]}
 */
function layersOf(models, committed) {
  // Shared weights are reported for each model. If that adds up to too much, equal ones are split.
  const overcounted = sum(models.map((model) => model.weight_bytes + model.cache_bytes)) > committed;
  const layers = models.flatMap(({ name, weight_bytes, cache_bytes }) => {
    const sharers = overcounted ? models.filter((m) => m.weight_bytes === weight_bytes).length : 1;
    return Object.entries({ weights: weight_bytes / sharers, cache: cache_bytes }).map(
      ([kind, bytes]) => ({
        key: `${kind} ${name}`,
        style: `${kind} ${colourOf(name)}`,
        label: `${name}: ${kind}`,
        bytes,
      }),
    );
  });
  const bytes = Math.max(0, committed - sum(layers.map((layer) => layer.bytes)));
  return [...layers, { key: "buffers", style: "buffers", label: "Working buffers", bytes }];
}

function drawChart() {
  const { width, height } = chart.getBoundingClientRect();
  const latest = samples.at(-1);
  if (!latest || width === 0) return;
  const peak = Math.max(1 << 20, ...samples.map(({ total }) => total));
  const limitShown = latest.limit <= peak * FAR_LIMIT;
  const top = limitShown ? Math.max(peak, latest.limit) : peak * 1.2;
  const span = Math.max(MIN_SPAN_MS, latest.at - samples[0].at);
  /** @param {number} at */
  const x = (at) => width - ((latest.at - at) / span) * (width - MARGIN.left);
  /** @param {number} bytes */
  const y = (bytes) => MARGIN.top + (1 - bytes / top) * (height - MARGIN.top - MARGIN.bottom);
  /** @type {(style: string, bytes: number) => SVGElement} */
  const rule = (style, bytes) => shape("path", { class: style, d: `M${MARGIN.left} ${y(bytes)}H${width}` });
  /** @type {(style: string, x: number, y: number, text: string) => SVGElement} */
  const label = (style, x, y, text) => shape("text", { class: style, x, y }, [text]);

  const step = 2 ** Math.ceil(Math.log2(top / 5));
  const ticks = Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
  const limitText = `Limit ${formatBytes(latest.limit)}${limitShown ? "" : " ↑"}`;
  chart.replaceChildren(
    ...ticks.map((bytes) => rule("grid", bytes)),
    ...ticks.map((bytes) => label("end", MARGIN.left - 8, y(bytes) + 4, formatBytes(bytes))),
    ...areas(x, y),
    ...(limitShown ? [rule("limit", latest.limit)] : []),
    label("end limit", width, y(limitShown ? latest.limit : top) - 7, limitText),
    label("start", MARGIN.left, height - 4, `${Math.round(span / 1000)} s ago`),
    label("end", width, height - 4, "now"),
  );
}

/**
 * The layers, stacked. A model that has left keeps its part of the past.
 * @param {(at: number) => number} x
 * @param {(bytes: number) => number} y
 */
function areas(x, y) {
  const layers = [...new Map(samples.flatMap((sample) => [...sample.layers])).values()];
  layers.sort((a, b) => Number(a.key === "buffers") - Number(b.key === "buffers"));
  const starts = samples.flatMap(({ at }, i) => (i === 0 || at - samples[i - 1].at > GAP_MS ? [i] : []));
  /** @param {number[]} heights */
  const points = (heights) =>
    heights.map((bytes, i) => `${x(samples[i].at).toFixed(1)} ${y(bytes).toFixed(1)}`);

  let stacked = samples.map(() => 0);
  return layers.flatMap(({ key, style, label }) => {
    const own = samples.map((sample) => sample.layers.get(key)?.bytes ?? 0);
    if (sum(own) === 0) return [];
    const lower = points(stacked);
    stacked = stacked.map((bytes, i) => bytes + own[i]);
    const upper = points(stacked);
    const outlines = starts.map((start, i) => {
      const end = starts[i + 1];
      return `M${[...upper.slice(start, end), ...lower.slice(start, end).reverse()].join("L")}Z`;
    });
    return shape("path", { class: style, d: outlines.join("") }, [shape("title", {}, [label])]);
  });
}

/** @param {string} name */
function colourOf(name) {
  const colour = colours.get(name) ?? `colour-${colours.size % COLOURS}`;
  colours.set(name, colour);
  return colour;
}

/** @param {number[]} values */
function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** @param {number} bytes */
function formatBytes(bytes) {
  if (bytes === 0) return "0";
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(bytes) / 10));
  const value = bytes / 1024 ** power;
  return `${value < 100 ? Number(value.toPrecision(3)) : Math.round(value)} ${units[power]}`;
}
