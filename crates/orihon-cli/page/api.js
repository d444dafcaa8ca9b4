// The server's routes. URLs are relative, so that a proxy may add a prefix.

/**
 * @typedef {{id: string, root: string, task: string | null}} Model
 * @typedef {{role: "system" | "user" | "assistant", content: string}} Message
 * @typedef {{model: string, messages: Message[], temperature?: number}} ChatRequest
 *
 * @typedef {object} Usage
 * @property {number} prompt_tokens
 * @property {number} completion_tokens
 * @property {{cached_tokens: number}} [prompt_tokens_details]
 *
 * @typedef {object} Chunk
 * @property {{delta?: Delta, finish_reason?: string | null}[]} [choices]
 * @property {Usage | null} [usage]
 * @typedef {{content?: string | null, reasoning_content?: string | null}} Delta
 *
 * @typedef {object} ModelMemory
 * @property {string} name
 * @property {string} state
 * @property {boolean} [pinned]
 * @property {number} weight_bytes
 * @property {number} cache_bytes
 * @property {number} host_bytes
 *
 * @typedef {object} Memory
 * @property {number} limit_bytes
 * @property {number} committed_bytes
 * @property {ModelMemory[]} models
 * @property {ModelMemory[]} unloading
 */

const KEY_ITEM = "orihon-api-key";

let key = savedKey();
/** @type {((refused: boolean) => Promise<string>) | undefined} */
let askForKey;
/** @type {Promise<void> | undefined} */
let asking;

/** @param {(refused: boolean) => Promise<string>} ask Told whether a key was tried. */
export function onKeyNeeded(ask) {
  askForKey = ask;
}

/** @returns {Promise<Model[]>} */
export async function listModels() {
  return (await (await request("v1/models")).json()).data;
}

/** @returns {Promise<Memory>} */
export async function readMemory() {
  return (await request("memory")).json();
}

/**
 * @param {"sleep" | "wake"} action
 * @param {string} model
 */
export async function command(action, model) {
  await (await request(`models/${action}`, { model })).json();
}

/**
 * @param {ChatRequest} chat
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(chat, signal) {
  const body = { ...chat, stream: true, stream_options: { include_usage: true } };
  let done = false;
  for await (const line of lines(await request("v1/chat/completions", body, signal))) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    done = data === "[DONE]";
    if (done) continue;
    const event = JSON.parse(data);
    if (event.error) throw new Error(event.error.message);
    yield event;
  }
  if (!done) throw new Error("The answer broke off.");
}

/** @param {Response} response */
async function* lines(response) {
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) return;
    const complete = (unfinished + value).split("\n");
    unfinished = complete.pop() ?? "";
    yield* complete;
  }
}

/**
 * @param {string} path
 * @param {object} [body] Makes it a POST.
 * @param {AbortSignal} [signal]
 */
async function request(path, body, signal) {
  for (;;) {
    const sentKey = key;
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: {
        ...(body && { "Content-Type": "application/json" }),
        ...(sentKey && { Authorization: `Bearer ${sentKey}` }),
      },
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal,
    }).catch(unreachable);
    if (response.ok) return response;
    const failure = await response.json().catch(() => null);
    if (response.status !== 401 || !askForKey) {
      throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
    }
    // Requests that are refused together share one question.
    if (key === sentKey) await (asking ??= askForKey(key !== "").then(useKey));
  }
}

/**
 * @param {unknown} cause
 * @returns {never}
 */
function unreachable(cause) {
  throw new Error("The server cannot be reached.", { cause });
}

function savedKey() {
  try {
    return sessionStorage.getItem(KEY_ITEM) ?? "";
  } catch {
    return "";
  }
}

/** @param {string} entered */
function useKey(entered) {
  key = entered;
  asking = undefined;
  try {
    sessionStorage.setItem(KEY_ITEM, key);
  } catch {
    // A browser that blocks storage asks again after a reload.
  }
}
