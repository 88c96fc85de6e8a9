// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { prefer, preferences } from "../state/preferences.js";

const dialog = byId("key");
const fields = dialog.querySelector("form").elements;
let key = preferences.get("key") ?? "";
let answer = null;

fields.cancel.onclick = () => dialog.close();

export const hasKey = () => key !== "";

export function keyHeaders() {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // A header is not Unicode.
  return key ? { authorization: `Bearer ${bytes}` } : {};
}

export function forgetKey() {
  key = "";
  prefer("key", undefined);
}

/** Call when the server has refused a request. Tell whether the user gave a key. */
export function askForKey() {
  if (dialog.open) return answer;
  byId("wrong-key").hidden = !key;
  forgetKey();
  dialog.returnValue = fields.key.value = "";
  dialog.showModal();
  answer = new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.returnValue) key = fields.key.value.trim();
      if (key && fields.remember.checked) prefer("key", key);
      resolve(hasKey());
    };
  });
  return answer;
}
