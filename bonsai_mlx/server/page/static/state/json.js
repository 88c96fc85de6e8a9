// JSON that keeps a whole number of any size, as Python's does: a tool's arguments may hold an id.

export function fromJson(text) {
  return JSON.parse(text, (_, value, { source } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value,
  );
}

export function toJson(whole, indent) {
  const spell = (_, value) => (typeof value === "bigint" ? JSON.rawJSON(`${value}`) : value);
  return JSON.stringify(whole, spell, indent);
}
