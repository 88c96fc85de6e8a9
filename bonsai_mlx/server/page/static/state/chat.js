// A chat is plain data. Its turns are a tree in a list that only grows: each names its parent by
// index, so an edit or a second try is a sibling, and replaces nothing. `last` ends the branch shown.

import { attachmentsOf, contentOf, describe, reasoningOf, textOf } from "./content.js";

export function newId() {
  const [number] = crypto.getRandomValues(new BigUint64Array(1));
  return number.toString(36);
}

export function newChat() {
  return { id: newId(), title: "", updated: Date.now(), system: null, turns: [], last: null };
}

export function setSystem(chat, text) {
  if (text === textOf(chat.system ?? {})) return;
  chat.system = text ? { role: "system", ...chat.system, content: text } : null;
}

export function addTurn(chat, message, parent = chat.last) {
  chat.last = chat.turns.push({ message, parent }) - 1;
  if (message.role === "user") chat.title ||= titleFor(message);
}

export function addEdit(chat, index, text) {
  const { message, parent } = chat.turns[index];
  addTurn(chat, { ...message, content: contentOf(text, attachmentsOf(message)) }, parent);
}

function titleFor(message) {
  const names = attachmentsOf(message).map((part) => describe(part).name);
  const words = (textOf(message).trim() || names.join(", ")).slice(0, 400).replace(/\s+/g, " ");
  return [...words].slice(0, 80).join("");
}

/** The indexes of the turns that are shown, in order. */
export function branch(chat) {
  const indexes = [];
  for (let index = chat.last; index !== null; index = chat.turns[index].parent) indexes.push(index);
  return indexes.reverse();
}

/** The indexes of each parent's children. */
export const families = (chat) => Map.groupBy(chat.turns.keys(), (n) => chat.turns[n].parent);

/** Show the branch that leads through a turn, to its latest end. */
export function choose(chat, index) {
  const children = families(chat);
  for (chat.last = index; children.has(chat.last);) chat.last = children.get(chat.last).at(-1);
}

/** A reply of ours that has not got as far as a first word. */
export function isBlank({ message, ending }) {
  return Boolean(ending) && !textOf(message) && !reasoningOf(message);
}

/** The branch that is shown, as the model and a saved chat have it. */
export function messagesOf(chat) {
  const turns = branch(chat).map((index) => chat.turns[index]);
  const messages = turns.filter((turn) => !isBlank(turn)).map((turn) => turn.message);
  return chat.system ? [chat.system, ...messages] : messages;
}

export function mentions(chat, words) {
  const texts = [chat.title, ...chat.turns.map((turn) => textOf(turn.message))];
  return texts.some((text) => text.toLowerCase().includes(words.toLowerCase()));
}
