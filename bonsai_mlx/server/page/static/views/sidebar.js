// The list of chats, with search, import, export and deletion.

import { changed } from "../state/changes.js";
import { mentions } from "../state/chat.js";
import { setUnsent } from "./composer.js";
import { byId, element, iconButton, onFilesPicked } from "./dom.js";
import { downloadChat, readChat } from "../state/files.js";
import { add, chats, remove, replying } from "../state/library.js";
import { notify } from "./notices.js";

const UNDO_FOR = 15_000; // Milliseconds.
const DAY = 86_400_000;

const narrow = matchMedia("(width < 50rem)");
const search = byId("search");
let drawn;

export function showSidebar(current) {
  const rows = [...chats.values()]
    .sort((a, b) => b.updated - a.updated)
    .map((chat) => [chat.id, chat.title, period(chat.updated), replying.has(chat)]);
  const state = JSON.stringify([rows, current.id, search.value]);
  if (state === drawn) return;
  drawn = state;

  const words = search.value.trim();
  const found = words ? rows.filter(([id]) => mentions(chats.get(id), words)) : rows;
  const items = [];
  for (const [heading, group] of Map.groupBy(found, ([, , when]) => when)) {
    items.push(element("li", { className: "heading" }, heading));
    items.push(...group.map(([id]) => item(id, id === current.id)));
  }
  const nothing = element(
    "li",
    { className: "heading" },
    words ? "No chat has that" : "No chats yet",
  );
  byId("chats").replaceChildren(...(items.length ? items : [nothing]));
}

function item(id, isCurrent) {
  const chat = () => chats.get(id); // Another tab's change replaces the object.
  const title = chat().title || "Untitled";
  const link = element("a", { href: `#${id}`, title, dir: "auto", onclick: closeDrawer }, title);
  link.ariaCurrent = isCurrent ? "page" : null;
  return element(
    "li",
    { className: replying.has(chat()) ? "active" : "" },
    link,
    iconButton("download", "Export", () => downloadChat(chat())),
    iconButton("trash", "Delete", () => removeForNow(chat())),
  );
}

function period(time) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY);
  if (days <= 1) return days < 1 ? "Today" : "Yesterday";
  return days <= 7 ? "Last 7 days" : "Earlier";
}

function removeForNow(chat) {
  remove(chat);
  setUnsent(chat.id, undefined);
  closeDrawer();
  const banner = notify(`Deleted “${chat.title}”.`, { Undo: () => addAndOpen(chat) });
  setTimeout(() => banner.remove(), UNDO_FOR);
}

function addAndOpen(chat) {
  add(chat);
  location.hash = chat.id;
}

async function importChats(files) {
  closeDrawer();
  for (const file of files) {
    await readChat(file).then(addAndOpen, (error) => notify(error.message));
  }
}

function setOpen(open) {
  document.body.dataset.sidebar = open ? "open" : "closed";
  byId("menu").ariaExpanded = open;
}

/** On a narrow screen the list covers the chat. */
export function closeDrawer() {
  if (narrow.matches) setOpen(false);
}

export function focusSearch() {
  setOpen(true);
  search.focus();
}

setOpen(!narrow.matches);
narrow.onchange = () => setOpen(!narrow.matches);
search.oninput = changed;
byId("menu").onclick = () => setOpen(document.body.dataset.sidebar === "closed");
byId("shade").onclick = closeDrawer;
onFilesPicked(byId("import"), byId("import-files"), importChats);
