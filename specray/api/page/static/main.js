// Polls the server, and asks for the key when it is refused.

import { ApiError, read, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, element, fill, sourceLabel } from "./dom.js";
import { markStale, showLive } from "./live.js";
import { scrape } from "./metrics.js";

const POLL_MS = 1000;
const MEANINGS = {
  target: "not guessed",
  draft: "the draft model",
  head: "the draft head",
  lookup: "from earlier text",
};

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const nextEvent = (target, type) =>
  new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

async function poll() {
  let hasKey = false;
  for (;;) {
    try {
      const status = JSON.parse(await read("status"));
      showKeyForm(false);
      showServer(status);
      showLive(status, await scrape());
    } catch (error) {
      markStale();
      byId("no-template").hidden = true; // the server may come back with another model
      if (error.status === 401) {
        await askForKey(hasKey ? error.message : "");
        hasKey = true;
        continue;
      }
      if (!(error instanceof ApiError)) console.error(error);
      showConnection("Offline, retrying", "error");
    }
    await sleep(POLL_MS);
    if (document.hidden) {
      markStale();
      await nextEvent(document, "visibilitychange");
    }
  }
}

/** Nothing is polled meanwhile, so that an open page does not fill the server's log with 401s. */
async function askForKey(problem) {
  showConnection("Needs a key");
  showKeyForm(true);
  byId("key-error").textContent = problem;
  byId("key").focus();
  await nextEvent(byId("key-form"), "submit");
  setKey(byId("key").value.trim());
  byId("key").value = byId("key-error").textContent = "";
}

function showKeyForm(isShown) {
  if (byId("key-form").hidden !== isShown) return;
  byId("key-form").hidden = !isShown;
  for (const node of [byId("chat"), byId("live"), byId("model").parentElement]) {
    node.hidden = isShown;
  }
  if (!isShown) byId("prompt").focus();
}

function showConnection(text, kind = "") {
  byId("connection").className = kind;
  fill(byId("connection"), text);
}

function showServer({ ready, models, replicas }) {
  showConnection(ready ? "Ready" : "Not ready", ready ? "good" : "error");

  const select = byId("model");
  const chosen = models.includes(select.value) ? select.value : models[0];
  fill(select, ...models.map((name) => element("option", { value: name }, name)));
  if (select.value !== chosen) select.value = chosen;

  if (!replicas.length) return; // the legend stays, for the answers that are on the page
  const sources = new Set(["target", ...replicas.flatMap((replica) => replica.proposers)]);
  const entry = (source) => element("li", {}, sourceLabel(source), ` ${MEANINGS[source] ?? ""}`);
  fill(byId("legend"), ...[...sources].map(entry));
}

byId("key-form").addEventListener("submit", (event) => event.preventDefault());
startChat();
poll();
