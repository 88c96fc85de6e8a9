// Where a message is written. Each chat has its unsent message, which survives a reload.

import { contentOf, describe } from "../state/content.js";
import * as database from "../state/database.js";
import {
  byId,
  element,
  fitHeight,
  hasKeyboard,
  iconButton,
  isSendKey,
  onFilesPicked,
} from "./dom.js";
import { readAttachment } from "../state/files.js";
import { notify } from "./notices.js";

const form = byId("composer");
const input = byId("prompt");
const unsent = await database.readAll("drafts").catch(() => new Map());
let name; // The key of the unsent message that is shown.
let attachments = [];
let busy = false;

export function showComposer(key, isBusy) {
  busy = isBusy;
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  if (key === name) return;
  name = key;
  input.value = unsent.get(name)?.text ?? "";
  setAttachments(unsent.get(name)?.attachments ?? []);
}

/** On a phone, the focus would bring up a keyboard that covers the chat. */
export function focusComposer() {
  if (hasKeyboard()) input.focus();
}

export function onSend(send) {
  form.onsubmit = (event) => {
    event.preventDefault();
    if (busy || isEmpty()) return;
    const content = contentOf(input.value, attachments);
    input.value = "";
    setAttachments([]);
    keepUnsent();
    send({ role: "user", content });
  };
}

/** A message that cannot be stored is still on the screen, and sending it reports the cause. */
export function setUnsent(key, message) {
  unsent.set(key, message);
  database.write("drafts", key, message).catch(() => {});
}

const isEmpty = () => !input.value.trim() && !attachments.length;

function keepUnsent() {
  setUnsent(name, isEmpty() ? undefined : { text: input.value, attachments });
  fit();
}

function fit() {
  byId("send").disabled = isEmpty();
  fitHeight(input);
}

function setAttachments(parts) {
  attachments = parts;
  const chips = parts.map((part) => {
    const { name: file } = describe(part);
    const remove = iconButton("cross", `Remove ${file}`, () => {
      setAttachments(attachments.filter((other) => other !== part));
      keepUnsent();
    });
    return element("li", {}, element("span", {}, file), remove);
  });
  byId("attachments").replaceChildren(...chips);
  fit();
}

async function attach(files) {
  for (const file of files) {
    try {
      const part = await readAttachment(file);
      setAttachments([...attachments, part]);
      keepUnsent();
    } catch (error) {
      notify(error.message);
    }
  }
}

input.oninput = keepUnsent;
input.onkeydown = (event) => {
  if (isSendKey(event)) form.onsubmit(event);
};
input.onpaste = ({ clipboardData }) => {
  // Office programs put a picture of the text beside the text itself.
  if (!clipboardData.getData("text/plain")) attach([...clipboardData.files]);
};
onFilesPicked(byId("attach"), byId("attach-files"), attach);
addEventListener("resize", fit);
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
