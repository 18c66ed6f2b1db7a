// The conversation and its controls. One turn runs at a time.

import { Answer } from "./answer.js";
import { compare } from "./compare.js";
import { byId, element } from "./dom.js";

const END_MARGIN_PX = 40;
const prompt = byId("prompt");
let messages = [];
let running = null; // the AbortController of the turn under way

export function startChat() {
  const composer = byId("composer");
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!prompt.value.trim()) prompt.focus();
    else if (!running) runTurn(event.submitter === byId("compare") ? compare : reply);
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    byId("turns").replaceChildren();
    prompt.focus();
  });
  followNewText();
}

/** `produce` fills the turn, and returns what a screen reader should say of it. */
async function runTurn(produce) {
  const text = prompt.value;
  const question = element("p", { class: "question", dir: "auto" }, text);
  const turn = element("article", { class: "turn" }, question);
  byId("turns").append(turn);
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
  prompt.value = "";
  setRunning(new AbortController());
  announce("Generating.");
  try {
    announce(await produce(turn, text, readSettings(), running.signal));
  } catch (error) {
    const isStopped = running.signal.aborted;
    const message = isStopped ? "Stopped." : error.message;
    turn.append(element("p", { class: isStopped ? "note" : "error" }, message));
    announce(message);
    if (!isStopped) prompt.value ||= text; // ready to be sent again
  } finally {
    setRunning(null);
  }
}

async function reply(turn, text, fields, signal) {
  const conversation = messages; // "New chat" may replace `messages` before the answer ends
  const question = { role: "user", content: text };
  const answer = new Answer();
  turn.append(answer.node);
  try {
    await answer.run([...conversation, question], fields, signal);
    return answer.content;
  } finally {
    // A stopped answer stays in the conversation. A failed one does not, nor does its question.
    if (answer.speculation || (signal.aborted && answer.content)) {
      conversation.push(question, { role: "assistant", content: answer.content });
    }
  }
}

function readSettings() {
  const temperature = byId("temperature");
  return {
    model: byId("model").value || null,
    temperature: temperature.value ? temperature.valueAsNumber : null,
    max_tokens: byId("max-tokens").valueAsNumber,
  };
}

/** Not `disabled`, under which a button would lose the keyboard's focus. */
function setRunning(controller) {
  running = controller;
  byId("stop").setAttribute("aria-disabled", !running);
  for (const id of ["send", "compare"]) byId(id).setAttribute("aria-disabled", Boolean(running));
}

function announce(text) {
  byId("announcement").textContent = text;
}

/** Keeps the end of the transcript in view, unless the reader has scrolled away from it. */
function followNewText() {
  const transcript = byId("transcript");
  let lastHeight = 0;
  new ResizeObserver(() => {
    const wasAtEnd = transcript.scrollTop + transcript.clientHeight >= lastHeight - END_MARGIN_PX;
    lastHeight = transcript.scrollHeight;
    if (wasAtEnd) transcript.scrollTop = lastHeight;
  }).observe(byId("turns"));
}
