// One answer: streams it, colours its tokens, and times it.

import { stream } from "./api.js";
import { byId, count, element, number } from "./dom.js";

export class Answer {
  content = ""; // without reasoning or markup, as the next turn sends it back
  tokens = []; // the text that each token added
  speculation = null; // the server's counts, once the answer has ended
  speed = null; // tokens/s from the first token on; null until a second chunk has come
  seconds = 0; // from sending the request to the last token

  #text = element("p", { class: "text", dir: "auto" });
  #figures = element("p", { class: "note figures" });
  #first = null; // when the first chunk came, and how many tokens it had
  node = element("div", { class: "answer" }, this.#text, this.#figures);

  /** `fields` are more fields of the request. */
  async run(messages, fields, signal) {
    const notice = byId("no-template");
    this.node.setAttribute("aria-busy", "true");
    try {
      if (notice.hidden) {
        try {
          return await this.#read("v1/chat/completions", { messages, ...fields }, signal);
        } catch (error) {
          if (!error.message.includes("has no chat template")) throw error;
          notice.hidden = false;
        }
      }
      await this.#read("v1/completions", { prompt: messages.at(-1).content, ...fields }, signal);
    } finally {
      this.node.removeAttribute("aria-busy");
    }
  }

  async #read(path, body, signal) {
    const start = performance.now();
    for await (const chunk of stream(path, { ...body, stream: true, trace: true }, signal)) {
      const [choice] = chunk.choices;
      this.seconds = (performance.now() - start) / 1000;
      this.content += choice.text ?? choice.delta.content ?? "";
      this.speculation = chunk.speculation ?? null;
      for (const { text, source } of choice.origins) {
        this.tokens.push(text);
        this.#text.append(element("span", { "data-source": source, title: source }, text));
      }
      this.#time();
      this.#figures.textContent = this.#describe(choice.finish_reason);
    }
  }

  #time() {
    this.#first ??= { seconds: this.seconds, numTokens: this.tokens.length };
    const decoding = this.seconds - this.#first.seconds;
    if (decoding > 0) this.speed = (this.tokens.length - this.#first.numTokens) / decoding;
  }

  #describe(finishReason) {
    const passes = this.speculation?.target_steps;
    return [
      count(this.tokens.length, "token") + (passes ? ` in ${count(passes, "pass", "passes")}` : ""),
      this.speed && `${number(this.speed, 1)} tokens/s`,
      `first token after ${number(this.#first.seconds, 2)} s`,
      finishReason === "length" && "cut off at the length limit",
    ]
      .filter(Boolean)
      .map((figure) => figure.replaceAll(" ", "\u00a0")) // a line breaks only between figures
      .join(" · ");
  }
}
