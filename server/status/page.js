"use strict";
// All that the server says goes into the page as text. Paths are relative, for a proxy that adds a prefix.

const POLL_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
const HISTORY_POINTS = 60;
const WINDOW_SCRAPES = 5; // rates and means are over this many intervals
const MAP_SQUARES = 768;

const element = (id) => document.getElementById(id);
const show = (id, text) => (element(id).textContent = text);

// The API

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let key = sessionStorage.getItem("key") ?? "";

// A header takes one byte for each character, and the server compares a key's UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function call(path, options = { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }) {
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${asBytes(key)}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `HTTP ${response.status}`);
}

// Gives value(name, label): the sum of the samples that have the label, and label(name, labelName).
function parseMetrics(text) {
  const samples = [...text.matchAll(/^([\w:]+)\{([^\n]*)\} (\S+)$/gm)];
  const named = (name) => samples.filter((sample) => sample[1] === name);
  return {
    seconds: performance.now() / 1000,
    value: (name, label = "") =>
      named(name).reduce((sum, sample) => sum + (sample[2].includes(label) ? Number(sample[3]) : 0), 0),
    label: (name, labelName) => named(name)[0]?.[2].match(`,${labelName}="([^"]*)"`)?.[1],
  };
}

// Figures

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const NONE = "\u2013";
const count = (n) => (Number.isFinite(n) ? (n < 1e5 ? whole : compact).format(n) : NONE);
const percent = (share) => (Number.isFinite(share) ? `${whole.format(100 * share)}%` : NONE);
const bytes = (n) => (n < 2 ** 30 ? `${whole.format(n / 2 ** 20)} MiB` : `${(n / 2 ** 30).toFixed(1)} GiB`);

function duration(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

let scrapes = [];
let points = [];

function measure(now, before) {
  const growth = (name) => now.value(name) - before.value(name);
  const rate = (name) => growth(name) / (now.seconds - before.seconds);
  const mean = (name) => growth(`${name}_sum`) / growth(`${name}_count`);
  return {
    output: rate("vllm:generation_tokens_total"),
    prompt: rate("vllm:prompt_tokens_total"),
    gap: mean("vllm:inter_token_latency_seconds"),
    firstToken: mean("vllm:time_to_first_token_seconds"),
    running: now.value("vllm:num_requests_running"),
    waiting: now.value("vllm:num_requests_waiting"),
  };
}

const peak = (...fields) => Math.max(1e-9, ...points.flatMap((point) => fields.map((field) => point[field] || 0)));

// The newest point is at the right edge, and a missing one leaves a gap.
function drawLine(id, className, field, top = peak(field)) {
  const { width, height } = element(id).getBoundingClientRect();
  const steps = points.map((point, i) => {
    if (!Number.isFinite(point[field])) return "";
    const x = (width * (HISTORY_POINTS - points.length + i)) / (HISTORY_POINTS - 1);
    const y = height - 2 - ((height - 5) * point[field]) / top;
    return Number.isFinite(points[i - 1]?.[field]) ? `L${x} ${y}` : `M${x} ${y}h0`;
  });
  element(id).querySelector(`.${className}`).setAttribute("d", steps.join(""));
}

function drawLoad(metrics) {
  const last = points.at(-1);
  show("output-rate", count(last.output));
  show("prompt-rate", count(last.prompt));
  show("token-gap", duration(last.gap));
  show("first-token", duration(last.firstToken));
  show("running", count(last.running));
  show("waiting", count(last.waiting));
  show("finished", count(metrics.value("vllm:e2e_request_latency_seconds_count")));
  show("refused", count(metrics.value("paged:refused_requests_total", ',reason="overload"')));
  // These pairs differ by orders of magnitude, so each line has its own scale.
  drawLine("throughput", "first", "output");
  drawLine("throughput", "second", "prompt");
  drawLine("latency", "first", "gap");
  drawLine("latency", "second", "firstToken");
  drawLine("queue", "first", "running", peak("running", "waiting"));
  drawLine("queue", "second", "waiting", peak("running", "waiting"));
}

function drawPool(metrics) {
  const [held, cached, free] = ["held", "cached", "free"].map((state) => {
    const pages = metrics.value("paged:kv_pages", `,state="${state}"`);
    show(state, count(pages));
    return pages;
  });
  const total = held + cached + free;
  const pagesPerSquare = Math.max(1, Math.ceil(total / MAP_SQUARES));
  const map = element("map");
  const squares = Math.ceil(total / pagesPerSquare);
  if (map.children.length !== squares)
    map.replaceChildren(...Array.from({ length: squares }, () => document.createElement("i")));
  [...map.children].forEach((square, i) => {
    const page = i * pagesPerSquare;
    square.className = page < held ? "held" : page < held + cached ? "cached" : "free";
  });
  const pageTokens = metrics.label("vllm:cache_config_info", "block_size");
  show("pool-scale", `${count(total)} pages of ${pageTokens} tokens, ${count(pagesPerSquare)} to a square`);
  const hits = metrics.value("vllm:prefix_cache_hits_total");
  show("prefix-hits", percent(hits / metrics.value("vllm:prefix_cache_queries_total")));
  show("preemptions", count(metrics.value("vllm:num_preemptions_total")));
  for (const tier of ["host", "disk"]) {
    element(`${tier}-tier`).parentElement.hidden = !metrics.value("paged:kv_tier_enabled", `,tier="${tier}"`);
    show(`${tier}-tier`, bytes(metrics.value("paged:kv_tier_used_bytes", `,tier="${tier}"`)));
  }
}

function drawPlans(metrics) {
  const plans = metrics.value("paged:plan_cache_plans");
  show("plans-note", plans ? "" : "empty: these attention kernels need no plans");
  show("plan-count", count(plans));
  show("plan-hits", count(metrics.value("paged:plan_cache_hits_total")));
  show("plan-misses", count(metrics.value("paged:plan_cache_misses_total")));
  show("plan-loads", count(metrics.value("paged:plan_cache_loads_total")));
  show("plan-time", duration(metrics.value("paged:plan_cache_build_seconds_total")));
}

function record(metrics) {
  const steps = "paged:steps_total";
  if (scrapes.length && metrics.value(steps) < scrapes.at(-1).value(steps)) scrapes = []; // it has restarted
  scrapes = [...scrapes.slice(-WINDOW_SCRAPES), metrics];
  points = [...points.slice(1 - HISTORY_POINTS), measure(metrics, scrapes[0])];
}

// Following the server

let model = null; // null until the server has accepted the key

function showState(text) {
  show("state", text);
  element("state").classList.toggle("ready", text === "ready");
}

function askForKey(complaint) {
  model = null;
  key = "";
  sessionStorage.removeItem("key");
  clearChat();
  show("model", "");
  show("details", "");
  show("login-error", complaint);
  showState("locked");
  element("live").hidden = element("forget").hidden = true;
  element("login").hidden = false;
  element("key").focus();
}

// The metrics need no key, but whoever has none is shown nothing.
async function introduce() {
  [model] = (await (await call("v1/models")).json()).data;
  show("model", model.id);
  element("live").hidden = false;
  element("forget").hidden = !key;
  if (key) sessionStorage.setItem("key", key);
}

async function refresh() {
  if (!model) await introduce();
  const metrics = parseMetrics(await (await call("metrics")).text());
  const state = await call("health").then(() => "ready", (error) => error.message);
  if (!model) return; // the key was forgotten meanwhile
  const version = metrics.label("paged:build_info", "version");
  show("details", `${count(model.max_model_len)} tokens of context, version ${version}`);
  showState(state);
  record(metrics);
  drawLoad(metrics);
  drawPool(metrics);
  drawPlans(metrics);
}

async function follow() {
  try {
    if (element("login").hidden) await refresh();
  } catch (error) {
    model = null; // the server that comes back may have another
    scrapes = [];
    if (error.status === 401) askForKey(key ? error.message : "");
    else showState(error instanceof Refusal ? error.message : "unreachable");
  }
  setTimeout(follow, POLL_MS);
}

element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = element("key").value.trim();
  element("key").value = "";
  element("login").hidden = true;
  showState("connecting");
});
element("forget").addEventListener("click", () => askForKey(""));

// Chat

let conversation = [];
let replying = null; // the AbortController of the reply under way

function addLine(className, text = "") {
  const line = document.createElement("p");
  line.className = className;
  element("transcript").append(line);
  extendLine(line, text);
  return line;
}

function extendLine(line, text) {
  const transcript = element("transcript");
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 60;
  if (text) line.append(text);
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

function clearChat() {
  replying?.abort();
  conversation = [];
  element("transcript").replaceChildren();
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the reply was broken off");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

async function streamReply(messages, reasoning, answer) {
  const start = performance.now();
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } }),
    signal: replying.signal,
  });
  for await (const event of readEvents(response)) {
    if (event.error) throw new Error(event.error.message);
    const delta = event.choices[0]?.delta ?? {};
    extendLine(reasoning, delta.reasoning_content ?? delta.reasoning);
    extendLine(answer, delta.content);
    if (event.usage)
      addLine("faint", `${count(event.usage.completion_tokens)} tokens in ${duration((performance.now() - start) / 1000)}`);
  }
}

// What was said before Stop stays in the conversation. A message that got no answer does not.
async function ask(text) {
  const turns = conversation;
  const question = { role: "user", content: text };
  replying = new AbortController();
  show("send", "Stop");
  addLine("user", text).scrollIntoView({ block: "nearest" });
  const [reasoning, answer] = [addLine("faint"), addLine("assistant")];
  try {
    await streamReply([...turns, question], reasoning, answer);
  } catch (error) {
    if (error.status === 401) askForKey(error.message);
    else if (!replying.signal.aborted) addLine("error", error.message);
  }
  if (answer.textContent) turns.push(question, { role: "assistant", content: answer.textContent });
  replying = null;
  show("send", "Send");
}

element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = element("message").value;
  if (replying) {
    replying.abort();
  } else if (text.trim()) {
    element("message").value = "";
    ask(text);
  }
});
element("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) element("composer").requestSubmit();
});
element("clear").addEventListener("click", clearChat);

follow();
