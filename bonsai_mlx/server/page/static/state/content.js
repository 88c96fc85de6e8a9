// A message's content: its words, and the files that travel with it as parts of their own.

const FILE = /^<file name="([^"\n]*)">\n(.*)\n<\/file>$/s;

export function filePart(name, text) {
  const label = name.replace(/["\n]/g, "'");
  return { type: "text", text: `<file name="${label}">\n${text}\n</file>` };
}

const wordsOf = (part) => part.text ?? part.refusal;
const isWords = (part) => typeof wordsOf(part) === "string" && !FILE.test(wordsOf(part));

export function textOf({ content }) {
  return Array.isArray(content) ? content.filter(isWords).map(wordsOf).join("\n") : (content ?? "");
}

export function attachmentsOf({ content }) {
  return Array.isArray(content) ? content.filter((part) => !isWords(part)) : [];
}

export const reasoningOf = (message) =>
  String(message.reasoning_content || message.reasoning || "");

export function describe(attachment) {
  const [, name, text] = FILE.exec(attachment.text) ?? [];
  return { name: name ?? String(attachment.type), text: text ?? "The model can read only text." };
}

export function contentOf(text, attachments) {
  if (!attachments.length) return text;
  return text ? [...attachments, { type: "text", text }] : attachments;
}
