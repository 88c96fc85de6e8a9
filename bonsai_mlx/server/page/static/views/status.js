// The line under the composer: which model answers, and how much of its context the chat takes.

import { branch } from "../state/chat.js";
import { byId, setText } from "./dom.js";
import { model } from "../state/server.js";

const [bar, label] = byId("context").children;

export function showStatus(chat) {
  setText(byId("model"), model.trouble ?? model.name ?? "Connecting…");
  const counted = branch(chat).findLast((index) => chat.turns[index].figures);
  byId("context").hidden = counted === undefined || !model.context;
  if (byId("context").hidden) return;
  const { prompt, generated } = chat.turns[counted].figures;
  const used = prompt + generated;
  Object.assign(bar, { max: model.context, value: used });
  setText(label, `${used.toLocaleString()} of ${model.context.toLocaleString()} tokens`);
}
