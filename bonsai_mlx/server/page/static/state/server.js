// The page's three requests, which server/page/routes.py answers.

import { changed } from "./changes.js";
import { toJson } from "./json.js";
import { askForKey, keyHeaders } from "../views/key.js";
import { preferences } from "./preferences.js";

const UNREACHABLE = "The server cannot be reached. Is bonsai-mlx serve still running?";
const LOST = "The connection to the server was lost before the reply ended.";

/** The server's `name`, `context`, `canThink` and `defaults`, or the `trouble` in getting them. */
export const model = {};

async function post(route, body, signal) {
  const headers = { "content-type": "application/json", ...keyHeaders() };
  const request = { method: "POST", headers, body: toJson(body), signal };
  const response = await fetch(`page/${route}`, request).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  const { status } = response;
  const { error } = await response.json().catch(() => ({})); // A proxy's error is not JSON.
  throw Object.assign(new Error(error?.message ?? `The server answered ${status}.`), { status });
}

/** Bring `model` up to date, asking for the key or waiting for the model to load if need be. */
export async function connect(signal) {
  for (;;) {
    try {
      const response = await post("model", { think: preferences.get("think") }, signal);
      return learn(await response.json());
    } catch (error) {
      if (signal?.aborted) throw error;
      const loading = error.status === 503;
      learn({ trouble: loading ? "The model is loading…" : "Not connected" });
      if (loading) await new Promise((resolve) => setTimeout(resolve, 1000));
      else if (error.status !== 401 || !(await askForKey())) throw error;
    }
  }
}

function learn(facts) {
  Object.assign(model, { trouble: null }, facts);
  changed();
}

export async function renderBlocks(text) {
  return (await post("markdown", { text })).json();
}

/** Yield a reply's events. The last has its `ending`. */
export async function* replyEvents(request, signal) {
  const response = await post("reply", { ...request, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error(LOST);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.ending) return;
    }
  }
}
