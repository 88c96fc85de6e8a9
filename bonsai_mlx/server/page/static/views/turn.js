// The view of one turn. `update` may be called for every token, so it leaves alone what is right.

import { isBlank } from "../state/chat.js";
import { focusComposer } from "./composer.js";
import { attachmentsOf, describe, reasoningOf, textOf } from "../state/content.js";
import { button, copyButton, element, fitHeight, iconButton, isSendKey, setText } from "./dom.js";
import { toJson } from "../state/json.js";
import { Markdown } from "./markdown.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "The reply reached its limit of tokens, or filled the context.",
  unfinished: "This reply was not finished.",
};

export function fold(label, text) {
  const body = element("div", { className: "plain" }, text);
  return element("details", {}, element("summary", {}, label), body);
}

class TurnView {
  element = element("article");
  footer = element("footer");
  #state;

  /** `actions` has `choose(index)`, `edit(text)`, `regenerate()` and `carryOn()`. */
  constructor(message, actions) {
    this.message = message;
    this.actions = actions;
    this.element.className = message.role;
  }

  /** `place` has the turn's `index` among its `siblings`, and `isLast` and `busy`. */
  update(turn, place) {
    this.message = turn.message;
    const state = JSON.stringify([place, turn.ending, turn.error, turn.figures?.leftOut]);
    if (state !== this.#state) this.drawControls(turn, place);
    this.#state = state;
  }

  drawControls(turn, place) {
    this.footer.replaceChildren(...this.#versions(place), ...this.buttons(turn, place));
  }

  buttons() {
    return textOf(this.message) ? [copyButton("Copy", () => textOf(this.message))] : [];
  }

  #versions({ index, siblings, busy }) {
    if (siblings.length === 1) return [];
    const position = siblings.indexOf(index);
    const step = (icon, title, to) => {
      const made = iconButton(icon, title, () => this.actions.choose(to));
      return Object.assign(made, { disabled: busy || to === undefined });
    };
    return [
      step("left", "Previous version", siblings[position - 1]),
      `${position + 1}/${siblings.length}`,
      step("right", "Next version", siblings[position + 1]),
    ];
  }
}

class UserView extends TurnView {
  #bubble;

  constructor(message, actions) {
    super(message, actions);
    const files = attachmentsOf(message).map(describe);
    this.#bubble = element("div", { className: "bubble plain", dir: "auto" }, textOf(message));
    this.element.ariaLabel = "You";
    this.element.append(...files.map(({ name, text }) => fold(name, text)));
    this.element.append(this.#bubble, this.footer);
  }

  buttons(turn, { busy }) {
    const edit = iconButton("pencil", "Edit", () => this.edit());
    return [...super.buttons(), Object.assign(edit, { disabled: busy })];
  }

  edit() {
    const value = textOf(this.message);
    const input = element("textarea", { value, dir: "auto", ariaLabel: "Edited message" });
    const close = () => {
      form.replaceWith(this.#bubble, this.footer);
      focusComposer();
    };
    const send = element("button", { className: "primary" }, "Send");
    const row = element("div", { className: "row" }, button("Cancel", close), send);
    const form = element("form", { className: "box" }, input, row);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!input.value.trim() && !attachmentsOf(this.message).length) return;
      this.actions.edit(input.value);
      close();
    };
    input.oninput = () => fitHeight(input);
    input.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) close();
      if (isSendKey(event)) form.onsubmit(event);
    };
    this.footer.remove();
    this.#bubble.replaceWith(form);
    fitHeight(input);
    input.focus();
  }
}

class AssistantView extends TurnView {
  #answer = new Markdown();
  #reasoning = new Markdown();
  #summary = element("summary");
  #thinking = element("details", { className: "thinking" }, this.#summary, this.#reasoning.element);
  #figures = element("span", { className: "figures" });
  #notes = element("div", { className: "notes" });

  constructor(message, actions) {
    super(message, actions);
    const calls = (message.tool_calls ?? []).map((call) => {
      const { name, arguments: given } = call.function ?? call;
      return fold(`Called ${name}`, typeof given === "string" ? given : toJson(given));
    });
    this.element.ariaLabel = "Model";
    this.element.append(this.#thinking, this.#answer.element, ...calls, this.#notes, this.footer);
  }

  update(turn, place) {
    super.update(turn, place);
    const writing = place.busy && place.isLast;
    const [text, reasoning] = [textOf(turn.message), reasoningOf(turn.message)];
    const thinking = writing && !text;
    this.element.ariaBusy = writing;
    this.element.classList.toggle("waiting", writing && isBlank(turn));
    this.#answer.show(text, writing);

    this.#thinking.hidden = !reasoning;
    this.#thinking.classList.toggle("active", thinking);
    setText(this.#summary, thinking ? "Thinking…" : thoughtFor(turn.figures));
    const showReasoning = () => this.#thinking.open && this.#reasoning.show(reasoning, thinking);
    this.#thinking.ontoggle = showReasoning;
    showReasoning();

    setText(this.#figures, speedOf(turn.figures));
    this.#figures.title = turn.figures?.model ?? "";
  }

  drawControls(turn, place) {
    super.drawControls(turn, place);
    this.#notes.replaceChildren();
    const note = (className, ...parts) => this.#notes.append(element("p", { className }, ...parts));
    const leftOut = turn.figures?.leftOut;
    if (leftOut && place.isLast) {
      const turns = leftOut === 1 ? "turn" : `${leftOut} turns`;
      note("", `The context is full: the model no longer sees the first ${turns}.`);
    }
    if (place.isLast && place.busy) return;
    const ending = turn.error ?? ENDINGS[turn.ending];
    if (!ending) return;
    const remedy = textOf(turn.message)
      ? button("Continue", this.actions.carryOn)
      : button("Try again", this.actions.regenerate);
    note(turn.error ? "error" : "", element("span", {}, ending), place.isLast ? remedy : "");
  }

  buttons(turn, { busy, isLast }) {
    if (busy && isLast) return [this.#figures];
    if (isBlank(turn)) return [];
    const again = iconButton("redo", "Regenerate", this.actions.regenerate);
    return [...super.buttons(), Object.assign(again, { disabled: busy }), this.#figures];
  }
}

/** A tool's result or a later system message, which only an imported chat has. */
class AsideView extends TurnView {
  constructor(message, actions) {
    super(message, actions);
    const label = message.role === "tool" ? "Tool result" : "System message";
    this.element.append(fold(label, textOf(message)));
  }
}

export function viewOf(message, actions) {
  const View = { user: UserView, assistant: AssistantView }[message.role] ?? AsideView;
  return new View(message, actions);
}

function thoughtFor({ thought } = {}) {
  return thought >= 1 ? `Thought for ${Math.round(thought)} s` : "Thoughts";
}

function speedOf({ generated, speed } = {}) {
  if (!generated) return "";
  const count = `${generated.toLocaleString()} ${generated === 1 ? "token" : "tokens"}`;
  return speed ? `${count} · ${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s` : count;
}
