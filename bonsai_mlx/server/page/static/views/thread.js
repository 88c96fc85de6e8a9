// The turns of the chat that is shown, scrolled to their end unless the user has gone back.

import { addEdit, branch, choose, families } from "../state/chat.js";
import { textOf } from "../state/content.js";
import { byId, setText } from "./dom.js";
import { replying, save } from "../state/library.js";
import { carryOn, regenerate, reply } from "../state/reply.js";
import { fold, viewOf } from "./turn.js";

const thread = byId("thread");
const scroller = byId("scroller");
const system = fold("System prompt", "");
let chat;
let views = new Map(); // By the turn's index.
let following = true;
let lastTop = 0;

thread.append(system);

export function showThread(shown) {
  if (shown.id !== chat?.id) {
    views.forEach((view) => view.element.remove());
    views = new Map();
    following = true;
  }
  chat = shown;
  system.hidden = !chat.system;
  setText(system.lastChild, textOf(chat.system ?? {}));

  const indexes = new Set(branch(chat));
  for (const [index, view] of views) {
    if (!indexes.has(index) && views.delete(index)) view.element.remove();
  }
  // Two branches share their beginning, so a turn that is new to the page belongs at its end.
  for (const index of indexes) {
    if (views.has(index)) continue;
    views.set(index, viewOf(chat.turns[index].message, actionsFor(index)));
    thread.append(views.get(index).element);
  }
  const [children, busy] = [families(chat), replying.has(chat)];
  // From the end, which is in sight, and so should be rendered first.
  for (const [index, view] of [...views].reverse()) {
    const turn = chat.turns[index];
    const siblings = children.get(turn.parent);
    view.update(turn, { index, siblings, busy, isLast: index === chat.last });
  }
  byId("welcome").hidden = indexes.size > 0;
}

export function editLastMessage() {
  if (!replying.has(chat)) [...views.values()].findLast((view) => view.edit)?.edit();
}

export function follow() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

function actionsFor(index) {
  const writing = (act) => (text) => {
    if (replying.has(chat)) return;
    act(text);
    follow();
  };
  return {
    choose(sibling) {
      choose(chat, sibling);
      following = false;
      save(chat);
    },
    edit: writing((text) => {
      addEdit(chat, index, text);
      reply(chat);
    }),
    regenerate: writing(() => regenerate(chat, index)),
    carryOn: writing(() => carryOn(chat)),
  };
}

function noteScroll() {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = following;
}

const resizes = new ResizeObserver(() => {
  noteScroll();
  if (following) follow();
});
resizes.observe(thread);
resizes.observe(scroller);
scroller.onscroll = noteScroll;
// What the user unfolds must not be scrolled away.
thread.onclick = ({ target }) => {
  if (target.closest("summary") && !replying.has(chat)) following = false;
};
byId("to-end").onclick = follow;
