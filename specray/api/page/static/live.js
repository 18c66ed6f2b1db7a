// The server's load, acceptance and workers.

import { byId, element, fill, number, sourceLabel } from "./dom.js";
import { generatedBetween, total } from "./metrics.js";

// The chart's viewBox in index.html: one unit across is one second.
const CHART_SECONDS = 59;
const CHART_HEIGHT = 20;
const NONE = "–";

let previous = null; // the last scrape
let rates = []; // each has a time and the tokens/s since the scrape before

const percent = (part, whole) => (whole ? `${number((100 * part) / whole)}%` : NONE);
const row = (...cells) => element("tr", {}, ...cells);
const cell = (content, attributes = {}) => element("td", attributes, content);
const placeholder = (text, colspan) => row(cell(text, { colspan, class: "note empty" }));

export function showLive(status, metrics) {
  byId("live").classList.remove("stale");
  const sum = (name) => status.replicas.reduce((value, replica) => value + replica[name], 0);
  fill(byId("running"), number(sum("running")));
  fill(byId("waiting"), number(sum("waiting")));
  fill(byId("cache"), percent(sum("kv_cache_tokens_used"), sum("kv_cache_tokens")));
  const prefix = (kind) => (metrics ? total(metrics, `prefix_cache_${kind}_total`) : 0);
  fill(byId("hits"), percent(prefix("hits"), prefix("queries")));
  showRate(metrics);
  showAcceptance(metrics);
  showWorkers(status);
}

/** For when nothing is being read. The next rate must not be a mean over that time. */
export function markStale() {
  byId("live").classList.add("stale");
  showRate(null);
}

function showRate(metrics) {
  const before = previous;
  previous = metrics;
  if (!before || !metrics) return fill(byId("rate"), NONE);

  const { time } = metrics;
  const rate = (1000 * generatedBetween(before, metrics)) / (time - before.time);
  const age = (each) => (time - each.time) / 1000;
  rates = [...rates, { time, rate }].filter((each) => age(each) <= CHART_SECONDS);
  const peak = Math.max(...rates.map((each) => each.rate));
  const points = rates.map((each) => [
    CHART_SECONDS - age(each),
    CHART_HEIGHT * (1 - each.rate / (peak || 1)),
  ]);
  const corners = [[CHART_SECONDS, CHART_HEIGHT], [points[0][0], CHART_HEIGHT]];
  byId("rate-line").setAttribute("points", points.join(" "));
  byId("rate-area").setAttribute("points", [...points, ...corners].join(" "));
  fill(byId("rate"), number(rate, rate < 100 ? 1 : 0));
  fill(byId("peak"), `${number(peak)} tokens/s`);
}

function showAcceptance(metrics) {
  const body = byId("acceptance");
  if (!metrics) return fill(body, placeholder("/metrics cannot be read.", 4));
  const pairs = metrics.samples
    .filter((each) => each.name === "spec_decode_num_draft_tokens_total")
    .map(({ labels }) => `${labels.proposer}:${labels.profile}`); // neither can have a colon
  const rows = [...new Set(pairs)].sort().map((pair) => {
    const [proposer, profile] = pair.split(":");
    const [accepted, verified] = ["accepted", "draft"].map((kind) =>
      total(metrics, `spec_decode_num_${kind}_tokens_total`, { proposer, profile }),
    );
    return row(
      cell(sourceLabel(proposer)),
      cell(profile || "(default)"),
      cell(`${number(accepted)} of ${number(verified)}`),
      cell(percent(accepted, verified)),
    );
  });
  fill(body, ...(rows.length ? rows : [placeholder("No drafts yet.", 4)]));
}

function showWorkers({ workers, replicas }) {
  const rows = workers.map(({ role, replica, node, pid, state }) =>
    row(
      cell(role),
      ...[replica, node ?? NONE].map((id) => cell(id, { title: id })),
      cell(pid ?? NONE),
      cell(state, { class: state === "ready" ? "good" : "error" }),
    ),
  );
  fill(byId("workers"), ...(rows.length ? rows : [placeholder("No replica is up.", 5)]));
  const remarks = replicas.flatMap(({ resting, fallbacks }) => [
    ...Object.entries(resting).map(([proposer, reason]) => `${proposer} is resting: ${reason}`),
    ...fallbacks,
  ]);
  fill(byId("remarks"), ...[...new Set(remarks)].map((line) => element("li", {}, line)));
}
