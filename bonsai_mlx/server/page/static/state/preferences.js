// The settings that all chats share. Each is stored alone, so two tabs do not undo each other's.

import * as database from "./database.js";
import { notify } from "../views/notices.js";

// The library reports a database that cannot be read.
export const preferences = await database.readAll("settings").catch(() => new Map());

/** `undefined` goes back to the default. */
export function prefer(name, value) {
  if (preferences.get(name) === value) return;
  preferences.set(name, value);
  database
    .write("settings", name, value)
    .catch((error) => notify(`The setting holds only until a reload. ${error.message}`));
}
