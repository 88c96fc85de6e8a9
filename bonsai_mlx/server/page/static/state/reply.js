// Streams the model's reply into a chat's last turn, even while another chat is shown.

import { changed } from "./changes.js";
import { addTurn, isBlank, messagesOf } from "./chat.js";
import { textOf } from "./content.js";
import { replying, save } from "./library.js";
import { announce } from "../views/notices.js";
import { connect, model, replyEvents } from "./server.js";
import { sampling } from "../views/settings.js";

const SAVE_EVERY = 1000; // Milliseconds.

/** Answer the turn at `parent`. */
export function reply(chat, parent = chat.last) {
  addTurn(chat, { role: "assistant", content: "" }, parent);
  write(chat, {});
}

export function regenerate(chat, index) {
  const turn = chat.turns[index];
  if (index === chat.last && isBlank(turn)) write(chat, {});
  else reply(chat, turn.parent);
}

export const carryOn = (chat) => write(chat, { continue_final_message: true });

export const stop = (chat) => replying.get(chat)?.abort();

async function write(chat, options) {
  const turn = chat.turns[chat.last];
  const control = new AbortController();
  const { signal } = control;
  // This is what a reload finds, if it comes before the end.
  Object.assign(turn, { ending: "unfinished", error: undefined });
  chat.updated = Date.now();
  replying.set(chat, control);
  save(chat);
  const saving = setInterval(() => save(chat), SAVE_EVERY);
  try {
    await connect(signal); // The server may have been restarted with another model.
    const request = { messages: messagesOf(chat), ...sampling(), ...options };
    await record(turn, replyEvents(request, signal));
  } catch (error) {
    if (signal.aborted) turn.ending = "stopped";
    else turn.error = error.message;
  }
  clearInterval(saving);
  replying.delete(chat);
  save(chat);
  announce(turn.error ?? textOf(turn.message));
}

/** Until the server's own figures come, with the last event, each piece counts as a token. */
async function record(turn, events) {
  const { message } = turn;
  const figures = { model: model.name, generated: 0, thought: turn.figures?.thought };
  let began;
  for await (const event of events) {
    const { content, reasoning_content: reasoning } = event.choices?.[0].delta ?? {};
    if (content) message.content += content;
    if (reasoning) message.reasoning_content = (message.reasoning_content ?? "") + reasoning;
    if (content || reasoning) {
      const seconds = (performance.now() - (began ??= performance.now())) / 1000;
      if (reasoning) figures.thought = seconds;
      if (seconds > 0.5) figures.speed = figures.generated / seconds;
      figures.generated += 1;
    }
    turn.figures = Object.assign(figures, event.figures);
    turn.ending = event.ending ?? turn.ending;
    changed();
  }
}
