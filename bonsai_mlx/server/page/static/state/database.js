// What the browser keeps, in IndexedDB. tests/stored/page.json is a sample.

// Raise the version with any change that an older page could damage, and migrate in `onupgradeneeded`.
const VERSION = 1;
const STORES = ["chats", "drafts", "settings"]; // "drafts" holds unsent messages.

const NEWER =
  "A newer bonsai-mlx has taken over this browser’s chats, and they are left untouched.";
const REASONS = {
  VersionError: NEWER,
  QuotaExceededError: "The browser has no room left. Delete some chats.",
};

let superseded = false;

const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open("bonsai-mlx", VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  request.onerror = () => reject(request.error);
  request.onsuccess = () => {
    request.result.onversionchange = () => {
      superseded = true;
      request.result.close();
    };
    resolve(request.result);
  };
});

/** Run `work` on a store as one transaction, and give what it returned once that is whole. */
async function transact(name, mode, work) {
  try {
    const transaction = (await opened).transaction(name, mode);
    const result = work(transaction.objectStore(name));
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    const reason = superseded ? NEWER : REASONS[error.name];
    throw new Error(reason ?? `The browser’s storage failed: ${error.message}`);
  }
}

export async function read(name, key) {
  return (await transact(name, "readonly", (store) => store.get(key))).result;
}

/** A store as a Map. */
export async function readAll(name) {
  const both = (store) => [store.getAllKeys(), store.getAll()];
  const [keys, values] = await transact(name, "readonly", both);
  return new Map(keys.result.map((key, n) => [key, values.result[n]]));
}

/** Store a value under a key. Writing `undefined` deletes the key. */
export function write(name, key, value) {
  const work = (store) => (value === undefined ? store.delete(key) : store.put(value, key));
  return transact(name, "readwrite", work);
}

/** Write, unless what is there has another revision than expected. Tell whether it was written. */
export async function writeOver(name, key, revision, value) {
  let written = false;
  await transact(name, "readwrite", (store) => {
    store.get(key).onsuccess = ({ target: { result } }) => {
      written = !result || result.revision === revision;
      if (written) store.put(value, key);
    };
  });
  return written;
}
