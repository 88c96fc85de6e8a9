// Shows Markdown as it grows. The server renders it, and is sent only the blocks that can still
// change. A long block is sent again only once it has grown by a fraction, so that the whole cost
// stays linear; meanwhile its new text is shown plain.

import { copyButton, element } from "./dom.js";
import { renderBlocks } from "../state/server.js";

const PAUSE = 80; // Milliseconds between two requests.
const SHORT = 1000; // Characters of a block that is sent for any growth at all.
const GROWTH = 1 / 16;

// The content policy lets no other code turn a string into markup.
const trust = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("markdown", trust) ?? trust;

// Finished texts take turns, or a long chat's would all stand in the way of the next reply.
let backlog = Promise.resolve();

export class Markdown {
  element = element("div", { className: "markdown" });
  #text = "";
  #growing = false;
  #busy = false;
  #blocks = []; // Each has its `html`, its `node`, and its `start` in the text.
  #rendered = ""; // The text that the blocks show.
  #final = true; // Whether they were rendered together, as links to a later definition need.
  #plain = element("span", { className: "plain" });

  show(text, growing) {
    this.#text = text.replace(/\r\n?/g, "\n");
    this.#growing = growing;
    if (this.#busy) return;
    if (!this.#isDue()) return this.#showRest();
    this.#busy = true;
    if (growing || this.#rendered) this.#catchUp();
    else backlog = backlog.then(() => this.#catchUp());
  }

  async #catchUp() {
    try {
      while (this.element.isConnected && this.#isDue()) {
        await this.#render(this.#text, this.#growing);
        if (this.#growing) await new Promise((resolve) => setTimeout(resolve, PAUSE));
      }
    } catch {
      // Without the server the text stays plain, until the next `show`. Others report the cause.
    }
    this.#busy = false;
    this.#showRest();
  }

  #isDue() {
    const added = this.#text.length - this.#rendered.length;
    if (!this.#growing) return added !== 0 || !this.#final;
    return added > 0 && added > GROWTH * (this.#text.length - this.#openStart() - SHORT);
  }

  /** Where the open blocks begin. A first line that is not whole may yet join the block before. */
  #openStart() {
    const lastLine = this.#rendered.lastIndexOf("\n");
    return this.#blocks.findLast((block) => block.start <= lastLine)?.start ?? 0;
  }

  async #render(text, growing) {
    const from = growing ? this.#openStart() : 0;
    const tail = text.slice(from);
    const fresh = await renderBlocks(tail);
    const starts = [0, ...Array.from(tail.matchAll(/\n/g), (found) => found.index + 1)];
    const old = this.#blocks.splice(this.#blocks.filter((block) => block.start < from).length);
    this.#plain.remove();
    for (const [n, { line, html }] of fresh.entries()) {
      // A block that has not changed keeps its node, and so the user's selection.
      const node = old[n]?.html === html ? old[n].node : toNode(html);
      if (!old[n]) this.element.append(node);
      else if (old[n].node !== node) old[n].node.replaceWith(node);
      this.#blocks.push({ html, node, start: from + starts[line] });
    }
    for (const { node } of old.slice(fresh.length)) node.remove();
    this.#rendered = text;
    this.#final = from === 0;
  }

  #showRest() {
    const rest = this.#text.slice(this.#rendered.length);
    if (!rest) return;
    const last = this.#blocks.at(-1)?.node ?? this.element;
    this.#plain.textContent = rest;
    ([...last.querySelectorAll("pre code, li, td, p")].at(-1) ?? last).append(this.#plain);
  }
}

function toNode(html) {
  const { content } = element("template", { innerHTML: policy.createHTML(html) });
  for (const pre of content.querySelectorAll("pre")) frame(pre);
  for (const block of content.children) block.dir ||= "auto";
  return content.firstElementChild;
}

function frame(pre) {
  const code = pre.firstElementChild;
  // The parser ends even an open block with a line break, after which no more text could follow.
  if (code.lastChild?.textContent.endsWith("\n")) {
    code.lastChild.textContent = code.lastChild.textContent.slice(0, -1);
  }
  const language = element("span", {}, code.className.replace("language-", ""));
  const copy = copyButton("Copy code", () => code.textContent);
  const figure = element("figure", { dir: "ltr" }, element("figcaption", {}, language, copy));
  pre.replaceWith(figure);
  figure.append(pre);
}
