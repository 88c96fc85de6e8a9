// All the chats: in memory, in the database, and in step with the other tabs.

import { changed } from "./changes.js";
import { newId } from "./chat.js";
import * as database from "./database.js";
import { downloadChat } from "./files.js";
import { notify } from "../views/notices.js";

const RETRY_AFTER = 2000; // Milliseconds.

export const chats = new Map();
/** The chats that this tab is writing a reply into, each with its AbortController. */
export const replying = new Map();

const unsaved = new Map(); // Each chat that is ahead of the database, with its latest write.
const tabs = new BroadcastChannel("chats");
let queue = Promise.resolve();
let warning = null;

export async function load() {
  try {
    for (const [id, chat] of await database.readAll("chats")) chats.set(id, chat);
  } catch (error) {
    notify(`Your chats cannot be opened. ${error.message}`);
  }
}

export function add(chat) {
  chats.set(chat.id, chat);
  save(chat);
  navigator.storage?.persist(); // Or the browser may clear them when its disk runs low.
}

export function save(chat) {
  if (chats.get(chat.id) !== chat) return; // The chat has not begun, or has been deleted.
  const writing = (queue = queue.then(() => write(chat, writing)));
  unsaved.set(chat, writing);
  changed();
}

export function remove(chat) {
  replying.get(chat)?.abort();
  chats.delete(chat.id);
  settle(chat);
  changed();
  queue = queue.then(async () => {
    try {
      await database.write("chats", chat.id, undefined);
      tabs.postMessage(chat.id);
    } catch (error) {
      notify(`The chat could not be deleted for good. ${error.message}`);
    }
  });
}

async function write(chat, writing) {
  if (unsaved.get(chat) !== writing) return; // A later write will do.
  try {
    const revision = newId();
    while (!(await database.writeOver("chats", chat.id, chat.revision, { ...chat, revision }))) {
      await fork(chat);
    }
    chat.revision = revision;
  } catch (error) {
    warn(error);
    setTimeout(() => unsaved.get(chat) === writing && save(chat), RETRY_AFTER);
    return;
  }
  tabs.postMessage(chat.id);
  if (unsaved.get(chat) === writing) settle(chat);
}

function settle(chat) {
  unsaved.delete(chat);
  if (unsaved.size) return;
  warning?.remove();
  warning = null;
}

/** Turn this tab's chat into a copy, since another tab has changed the stored chat too. */
async function fork(chat) {
  const theirs = chat.id;
  chats.delete(theirs);
  Object.assign(chat, { id: newId(), title: `${chat.title} (copy)` });
  chats.set(chat.id, chat);
  changed();
  notify("Another tab changed this chat at the same time, so this one goes on as a copy.");
  await reload(theirs);
}

function warn(error) {
  warning ??= notify(`The latest changes are not saved. ${error.message}`, {
    "Export them": () => [...unsaved.keys()].forEach(downloadChat),
  });
}

async function reload(id) {
  const stored = await database.read("chats", id);
  const ours = chats.get(id);
  if (unsaved.has(ours) || replying.has(ours)) return; // The next write will find the conflict.
  if (stored) chats.set(id, stored);
  else chats.delete(id);
  changed();
}

tabs.onmessage = ({ data: id }) => reload(id).catch((error) => notify(error.message));
addEventListener("beforeunload", (event) => warning && event.preventDefault());
