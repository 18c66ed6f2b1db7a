// One prompt with speculation on and off.

import { Answer } from "./answer.js";
import { count, element, number } from "./dom.js";
import { generatedBetween, scrape } from "./metrics.js";

const MIN_TIMED_TOKENS = 32;
const TIMING_TOLERANCE = 1.1;
const METHOD =
  "This prompt alone, with one seed, run one after the other. " +
  "Neither run could use a cached prefix or a stored answer.";

const random = (length) => crypto.getRandomValues(new Uint32Array(length));

class Side {
  answer = new Answer();
  #speed = element("span", { class: "speed" });
  #bar = element("div", { class: "bar" });

  constructor(enabled) {
    this.enabled = enabled;
    const title = element("h3", {}, `Speculation ${enabled ? "on" : "off"}`);
    const heading = element("div", { class: "row" }, title, this.#speed);
    this.node = element("div", { class: "side" }, heading, this.#bar, this.answer.node);
  }

  showSpeed(fastest) {
    const { speed } = this.answer;
    if (!speed) return;
    this.#speed.textContent = `${number(speed, 1)} tokens/s`;
    this.#bar.style.width = `${(100 * speed) / fastest}%`;
  }
}

/** Shows both runs in `turn`, and returns the verdict. */
export async function compare(turn, prompt, fields, signal) {
  // Speculation goes first, so that a cold start counts against it.
  const sides = [new Side(true), new Side(false)];
  const [on, off] = sides.map((side) => side.answer);
  turn.append(element("div", { class: "sides" }, ...sides.map((side) => side.node)));

  const [seed] = random(1);
  const before = await scrape();
  for (const { answer, enabled } of sides) {
    // With a salt of its own, a run finds nothing in the prefix cache or in lookup's store.
    const own = { seed, speculation: { enabled }, cache_salt: random(4).join("-") };
    await answer.run([{ role: "user", content: prompt }], { ...fields, ...own }, signal);
    for (const side of sides) side.showSpeed(Math.max(on.speed, off.speed));
  }
  const after = await scrape();
  const numGenerated = before && after ? generatedBetween(before, after) : null;

  const verdict = `${compareTexts(on, off)} ${compareSpeeds(on, off)}`.trim();
  turn.append(
    element("p", { class: "verdict" }, verdict),
    element("p", { class: "note" }, [METHOD, ...caveats(on, off, numGenerated)].join(" ")),
  );
  return verdict;
}

/** The index of the first token that differs, or -1. */
function findDifference(on, off) {
  const longer = on.tokens.length > off.tokens.length ? on : off;
  return longer.tokens.findIndex((_, index) => on.tokens[index] !== off.tokens[index]);
}

function compareTexts(on, off) {
  const index = findDifference(on, off);
  return index < 0 ? "The same text." : `The texts differ from token ${number(index + 1)} on.`;
}

function compareSpeeds(on, off) {
  if (!on.speed || !off.speed) return "";
  const ratio = number(on.speed / off.speed, 2);
  const times = `${number(on.seconds, 2)} s against ${number(off.seconds, 2)} s in all`;
  return `Speculation decoded at ${ratio}× the speed, and took ${times}.`;
}

function caveats(on, off, numGenerated) {
  const numOthers = numGenerated - on.tokens.length - off.tokens.length;
  const passRatio = off.speculation.target_steps / on.speculation.target_steps;
  return [
    findDifference(on, off) >= 0 &&
      "Texts can differ under the rejection rule, or where rounding decides a near-tie.",
    !on.speculation.drafted_tokens && "No draft was verified, so both runs decoded plainly.",
    off.speed &&
      on.speed / off.speed > TIMING_TOLERANCE * passRatio &&
      `Fewer passes explain at most ${number(passRatio, 2)}×; the rest is noise in the timing.`,
    Math.min(on.tokens.length, off.tokens.length) < MIN_TIMED_TOKENS &&
      "An answer this short gives only a rough speed.",
    numGenerated === null && "Whether other requests ran meanwhile is not known.",
    numOthers > 0 &&
      `Other requests got ${count(numOthers, "token")} meanwhile, which skews the speeds.`,
  ].filter(Boolean);
}
