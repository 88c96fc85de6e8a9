// The settings dialog and the thinking switch, and what they ask of a reply.

import { changed } from "../state/changes.js";
import { setSystem } from "../state/chat.js";
import { textOf } from "../state/content.js";
import { byId } from "./dom.js";
import { forgetKey, hasKey } from "./key.js";
import { save } from "../state/library.js";
import { notify } from "./notices.js";
import { prefer, preferences } from "../state/preferences.js";
import { connect, model } from "../state/server.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = form.elements;
const numbers = [...form.querySelectorAll("[type=number]")];

const thinks = () => preferences.get("think") ?? model.defaults?.think;
export const usualSystem = () => preferences.get("system") ?? "";

export function sampling() {
  const request = Object.fromEntries(numbers.map(({ name }) => [name, preferences.get(name)]));
  request.max_tokens ??= model.defaults.max_tokens ?? -1;
  if (model.canThink) request.think = thinks();
  return request;
}

export function showThinkSwitch() {
  byId("think").hidden = !model.canThink;
  byId("think").ariaPressed = thinks();
}

/** `chat` is a function, since another tab may replace the object while the dialog is open. */
export function openSettings(chat) {
  fields.system.value = textOf(chat().system ?? {});
  const system = fields.system.value; // With its line ends as the field has them.
  const wasUsual = (fields.always.checked = system !== "" && system === usualSystem());
  for (const input of numbers) {
    input.value = preferences.get(input.name) ?? "";
    input.placeholder = model.defaults?.[input.name] ?? "None";
  }
  fields.theme.value = preferences.get("theme") ?? "";
  fields.forget.hidden = !hasKey();

  form.onsubmit = () => {
    if (fields.always.checked) prefer("system", fields.system.value);
    else if (wasUsual) prefer("system", undefined);
    for (const input of numbers) prefer(input.name, input.value ? input.valueAsNumber : undefined);
    prefer("theme", fields.theme.value || undefined);
    applyTheme();
    if (fields.system.value !== system) {
      setSystem(chat(), fields.system.value);
      save(chat());
      changed();
    }
  };
  dialog.showModal();
}

function applyTheme() {
  document.documentElement.style.colorScheme = preferences.get("theme") ?? "";
}

applyTheme();
fields.cancel.onclick = () => dialog.close();
fields.forget.onclick = () => {
  forgetKey();
  fields.forget.hidden = true;
};
byId("think").onclick = () => {
  prefer("think", !thinks());
  changed();
  connect().catch((error) => notify(error.message)); // The defaults may depend on it.
};
