// Reads the samples of /metrics.

import { read } from "./api.js";

const SAMPLE = /^specray:(\w+)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

/** Null if there are none to be had: a proxy may keep /metrics private. */
export async function scrape() {
  const text = await read("metrics").catch(() => null);
  if (text === null) return null;
  const samples = [...text.matchAll(SAMPLE)].map(([, name, labels, value]) => ({
    name,
    labels: Object.fromEntries([...labels.matchAll(LABEL)].map((match) => match.slice(1))),
    value: Number(value),
  }));
  return { samples, time: performance.now() };
}

/** The sum of the samples that have this name and these labels. */
export function total({ samples }, name, labels = {}) {
  const wanted = Object.entries(labels);
  return samples
    .filter((each) => each.name === name && wanted.every(([k, v]) => each.labels[k] === v))
    .reduce((sum, each) => sum + each.value, 0);
}

/** Only replicas in both scrapes count: one that missed the first would bring its whole total. */
export function generatedBetween(before, after) {
  const replicas = new Set(before.samples.map((each) => each.labels.replica).filter(Boolean));
  const generated = (scraped, replica) => total(scraped, "generation_tokens_total", { replica });
  return [...replicas]
    .map((replica) => Math.max(0, generated(after, replica) - generated(before, replica)))
    .reduce((sum, each) => sum + each, 0);
}
