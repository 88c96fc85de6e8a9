// The user's files: text to attach, and chats in the format of `Chat.save`.

import { addTurn, messagesOf, newChat } from "./chat.js";
import { filePart } from "./content.js";
import { element } from "../views/dom.js";
import { fromJson, toJson } from "./json.js";

const MAX_ATTACHMENT = 4e6; // Bytes.
const MAX_CHAT = 64e6;
const MAX_MESSAGES = 10_000;
const MAX_DEPTH = 64;
const BYTE_ORDER_MARKS = { "255,254": "utf-16le", "254,255": "utf-16be" };
const ROLES = ["system", "developer", "user", "assistant", "tool"];

/** UTF-8, or UTF-16 with a byte order mark, as the commands read it. */
async function readText(file, limit) {
  if (file.size > limit) throw new Error(`${file.name} is over the limit of ${limit / 1e6} MB.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = BYTE_ORDER_MARKS[bytes.slice(0, 2).join()] ?? "utf-8";
  let text;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${file.name} is not text, or not saved as UTF-8.`);
  }
  if (text.includes("\0")) throw new Error(`${file.name} is not text.`);
  return text.replaceAll("\r\n", "\n");
}

export async function readAttachment(file) {
  return filePart(file.name, await readText(file, MAX_ATTACHMENT));
}

/** Messages are kept as they are, with any fields that the page has no use for. */
export async function readChat(file) {
  const saved = parse(await readText(file, MAX_CHAT), file.name);
  const { messages, ...envelope } = Array.isArray(saved) ? { messages: saved } : { ...saved };
  check(messages, file.name);
  const chat = newChat();
  if (!Array.isArray(saved)) chat.envelope = envelope;
  if (["system", "developer"].includes(messages[0]?.role)) chat.system = messages.shift();
  for (const message of messages) addTurn(chat, message);
  chat.title = file.name.replace(/\.json$/i, "");
  return chat;
}

function parse(text, name) {
  let value;
  try {
    value = fromJson(text);
  } catch (error) {
    throw new Error(`${name} is not a saved chat: ${error.message}`);
  }
  if (isDeeper(value, MAX_DEPTH)) throw new Error(`${name} is nested over ${MAX_DEPTH} deep.`);
  return value;
}

const isObject = (value) => typeof value === "object" && value !== null;

function isDeeper(value, depth) {
  return isObject(value) && (!depth || Object.values(value).some((v) => isDeeper(v, depth - 1)));
}

/** Check messages as far as showing them needs. The server checks the rest when they are sent. */
function check(messages, name) {
  if (!Array.isArray(messages)) throw new Error(`${name} does not hold a list of messages.`);
  if (messages.length > MAX_MESSAGES) {
    throw new Error(`${name} is over the limit of ${MAX_MESSAGES.toLocaleString()} messages.`);
  }
  const areObjects = (items) => Array.isArray(items) && items.every(isObject);
  messages.forEach((message, n) => {
    const fault = (what) => new Error(`Message ${n + 1} of ${name} needs ${what}.`);
    if (!ROLES.includes(message?.role)) throw fault(`one of the roles ${ROLES.join(", ")}`);
    const content = message.content ?? "";
    if (typeof content !== "string" && !areObjects(content)) throw fault("text or a list of parts");
    if (!areObjects(message.tool_calls ?? [])) throw fault("its tool_calls as a list of objects");
  });
}

export function downloadChat(chat) {
  const messages = messagesOf(chat);
  const text = toJson(chat.envelope ? { ...chat.envelope, messages } : messages, 2);
  const href = URL.createObjectURL(new Blob([text, "\n"], { type: "application/json" }));
  element("a", { href, download: `${chat.title || "chat"}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
