// Where a message is written. Each chat has its draft, which survives a reload.

import { contentOf, describe } from "./content.js";
import * as database from "./database.js";
import {
  byId,
  element,
  fitHeight,
  hasKeyboard,
  iconButton,
  isSendKey,
  onFilesPicked,
} from "./dom.js";
import { readAttachment } from "./files.js";
import { notify } from "./notices.js";

const form = byId("composer");
const input = byId("prompt");
const drafts = await database.readAll("drafts").catch(() => new Map());
let name; // Of the draft that is shown.
let attachments = [];
let busy = false;

export function showComposer(draftName, isBusy) {
  busy = isBusy;
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  if (draftName === name) return;
  name = draftName;
  input.value = drafts.get(name)?.text ?? "";
  setAttachments(drafts.get(name)?.attachments ?? []);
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
    keepDraft();
    send({ role: "user", content });
  };
}

/** A draft that cannot be stored is still on the screen, and sending it reports the cause. */
export function setDraft(draftName, draft) {
  drafts.set(draftName, draft);
  database.write("drafts", draftName, draft).catch(() => {});
}

const isEmpty = () => !input.value.trim() && !attachments.length;

function keepDraft() {
  setDraft(name, isEmpty() ? undefined : { text: input.value, attachments });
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
      keepDraft();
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
      keepDraft();
    } catch (error) {
      notify(error.message);
    }
  }
}

input.oninput = keepDraft;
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
