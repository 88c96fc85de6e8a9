// Drives our server with Ollama's JavaScript client. scripts/ollama_clients.py runs this.
// Usage: node ollama_client.mjs URL RED_CIRCLE_PNG NODE_MODULES

import assert from "node:assert/strict";
import { createRequire } from "node:module";

const [host, image, modules] = process.argv.slice(2);
const { Ollama } = createRequire(`${modules}/`)("ollama");
const ollama = new Ollama({ host });
const greedy = { model: "demo", options: { temperature: 0 } };
const ask = (content) => [{ role: "user", content }];
const loaded = async () => (await ollama.ps()).models.map((model) => model.name);

const { models } = await ollama.list();
assert.deepEqual(models.map((model) => model.name), ["demo:latest", "toy_vision:latest"]);
assert((await ollama.show({ model: "toy_vision" })).capabilities.includes("vision"));

const sum = { ...greedy, messages: ask("What is 2 + 3?"), think: true };
const whole = await ollama.chat(sum);
assert.match(whole.message.content, /5/);
assert(whole.message.thinking);
const parts = [];
for await (const part of await ollama.chat({ ...sum, stream: true })) parts.push(part);
assert(parts.length > 2);
assert.equal(parts.map((part) => part.message.content).join(""), whole.message.content);

const parameters = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const tools = [{ type: "function", function: { name: "get_weather", parameters } }];
const messages = ask("What is the weather in Paris?");
const { message } = await ollama.chat({ ...greedy, messages, tools });
assert.deepEqual(message.tool_calls[0].function.arguments, { city: "Paris" });
messages.push(message, { role: "tool", tool_name: "get_weather", content: "sunny" });
assert.match((await ollama.chat({ ...greedy, messages, tools })).message.content, /sunny/);

const shown = [{ role: "user", content: "What is this?", images: [image] }];
const seen = await ollama.chat({ ...greedy, model: "toy_vision", messages: shown, think: false });
assert.match(seen.message.content, /red circle/);

const { embeddings } = await ollama.embed({ model: "demo", input: ["oak", "elm"] });
assert.equal(embeddings.length, 2);
assert(Math.abs(Math.hypot(...embeddings[0]) - 1) < 1e-5);

assert((await loaded()).includes("demo:latest"));
await ollama.generate({ model: "demo", keep_alive: 0 });
assert.deepEqual(await loaded(), ["toy_vision:latest"]);
await assert.rejects(ollama.show({ model: "absent" }), { status_code: 404, message: /no model/ });
