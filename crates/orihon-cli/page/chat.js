// The conversation and the form under it.

import { listModels, streamChat } from "./api.js";
import { byId, element, messageOf, setText } from "./dom.js";
import { MarkdownStream } from "./markdown.js";

/** @import { ChatRequest, Chunk, Message, Usage } from "./api.js" */

const BOTTOM_SLACK_PX = 8;
const FIGURES_EVERY_MS = 250;
/** Tokens that arrive within a shorter time came in one read, which says nothing of their rate. */
const MIN_TIMED_MS = 20;

const scroller = byId("scroller", HTMLElement);
const turns = byId("turns", HTMLElement);
const composer = byId("composer", HTMLFormElement);
const messageInput = byId("message", HTMLTextAreaElement);
const modelInput = byId("model", HTMLSelectElement);
const systemInput = byId("system", HTMLTextAreaElement);
const temperatureInput = byId("temperature", HTMLInputElement);
const options = byId("options", HTMLElement);
const optionsButton = byId("show-options", HTMLButtonElement);
const sendButton = byId("send", HTMLButtonElement);
const stopButton = byId("stop", HTMLButtonElement);
const errorLine = byId("chat-error", HTMLElement);
const announcer = byId("announcer", HTMLElement);

/** @type {Message[]} */
let history = [];
/** @type {AbortController | undefined} */
let running;
let following = true;

export function startChat() {
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  messageInput.addEventListener("keydown", (event) => {
    // Safari ends a composition before its Enter arrives, but gives that key the code 229.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    event.preventDefault();
    send();
  });
  messageInput.addEventListener("input", fitMessageInput);
  optionsButton.addEventListener("click", () => showOptions(Boolean(options.hidden)));
  stopButton.addEventListener("click", () => running?.abort());
  byId("new-chat", HTMLButtonElement).addEventListener("click", clear);
  followNewText();
}

/** Offers the models that can chat, and keeps the choice if it is still one of them. */
export async function refreshModels() {
  const names = (await listModels())
    .filter(({ id, root, task }) => id === root && (task ?? "generate") === "generate")
    .map(({ id }) => id);
  const offered = [...modelInput.options].map(({ value }) => value);
  if (names.length > 0 && names.join("\n") === offered.join("\n")) return;
  const chosen = modelInput.value;
  modelInput.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  if (names.length === 0) modelInput.add(new Option("No model can chat", ""));
}

function followNewText() {
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    // Text may have grown since the page scrolled itself, so only a move upwards lets go.
    if (scrollHeight - scrollTop - clientHeight <= BOTTOM_SLACK_PX) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  });
  // Reasoning that the reader unfolds must not scroll away.
  turns.addEventListener("click", ({ target }) => {
    if (!running && target instanceof Element && target.closest("summary")) following = false;
  });
  const observer = new ResizeObserver(() => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(turns);
  observer.observe(scroller);
}

function fitMessageInput() {
  messageInput.style.height = "";
  if (messageInput.value) messageInput.style.height = `${messageInput.scrollHeight}px`;
}

/** @param {string} text */
function setMessage(text) {
  messageInput.value = text;
  fitMessageInput();
}

/** @param {boolean} shown */
function showOptions(shown) {
  options.hidden = !shown;
  optionsButton.setAttribute("aria-expanded", String(shown));
}

/** @param {AbortController | undefined} controller */
function setRunning(controller) {
  running = controller;
  const [leaving, coming] = running ? [sendButton, stopButton] : [stopButton, sendButton];
  coming.hidden = false;
  if (document.activeElement === leaving) coming.focus();
  leaving.hidden = true;
}

function clear() {
  running?.abort();
  history = [];
  turns.replaceChildren();
  errorLine.textContent = announcer.textContent = "";
  messageInput.focus();
}

/** @param {Message} question */
function requestFor(question) {
  /** @type {ChatRequest} */
  const request = { model: modelInput.value, messages: [...history, question] };
  const system = systemInput.value.trim();
  if (system) request.messages.unshift({ role: "system", content: system });
  if (temperatureInput.value) request.temperature = temperatureInput.valueAsNumber;
  return request;
}

async function send() {
  const content = messageInput.value;
  if (running || !content.trim()) return;
  if (!temperatureInput.validity.valid) {
    showOptions(true);
    temperatureInput.reportValidity();
    return;
  }
  errorLine.textContent = modelInput.value ? "" : "There is no model to chat with.";
  if (!modelInput.value) return;

  /** @type {Message} */
  const question = { role: "user", content };
  const bubble = element("article", { class: "question", "aria-label": "You" }, [content]);
  const answer = new Answer(modelInput.value);
  const controller = new AbortController();
  turns.append(bubble, answer.element);
  following = true;
  setMessage("");
  setRunning(controller);
  announcer.textContent = "Answering";

  let failure = "";
  try {
    for await (const chunk of streamChat(requestFor(question), controller.signal)) answer.add(chunk);
  } catch (error) {
    if (!controller.signal.aborted) failure = messageOf(error);
  }
  answer.finish(controller.signal.aborted);
  controller.abort();
  setRunning(undefined);
  const cleared = !bubble.isConnected;
  if (cleared) return;

  errorLine.textContent = failure;
  announcer.textContent = answer.content.element.innerText;
  if (answer.begun) {
    history.push(question, { role: "assistant", content: answer.content.text });
  } else {
    // The question goes back to be sent again, as templates want the roles to alternate.
    bubble.remove();
    answer.element.remove();
    setMessage([content, messageInput.value].filter(Boolean).join("\n\n"));
  }
}

/** One turn of a model, with its timing. */
class Answer {
  content = new MarkdownStream();
  #reasoning = new MarkdownStream();
  #details = element("details", { hidden: "", open: "" }, [
    element("summary", {}, ["Reasoning"]),
    this.#reasoning.element,
  ]);
  #figures = element("p", { class: "figures" });
  #sentAt = performance.now();
  #firstAt = 0;
  #lastAt = 0;
  #figuresAt = 0;
  #pieces = 0;
  /** @type {Usage | undefined} */
  #usage;
  #finishReason = "";

  /** @param {string} model */
  constructor(model) {
    const parts = [element("h2", {}, [model]), this.#details, this.content.element, this.#figures];
    this.element = element("article", { class: "answer", "aria-busy": "true" }, parts);
  }

  get begun() {
    return this.#pieces > 0 || this.#finishReason !== "";
  }

  /** @param {Chunk} chunk */
  add({ choices, usage }) {
    this.#usage = usage ?? this.#usage;
    this.#finishReason = choices?.[0]?.finish_reason ?? this.#finishReason;
    const { content, reasoning_content: reasoning } = choices?.[0]?.delta ?? {};
    if (reasoning) {
      this.#details.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) {
      if (!this.content.text) this.#details.open = false;
      this.content.append(content);
    }
    if (!content && !reasoning) return;
    this.#pieces += 1;
    this.#lastAt = performance.now();
    this.#firstAt ||= this.#lastAt;
    if (this.#lastAt - this.#figuresAt >= FIGURES_EVERY_MS) this.#showFigures("");
  }

  /** @param {boolean} stopped */
  finish(stopped) {
    this.#reasoning.finish();
    this.content.finish();
    this.element.removeAttribute("aria-busy");
    const cutShort = this.#finishReason === "length" ? "Reached the length limit" : "";
    this.#showFigures(stopped ? "Stopped" : cutShort);
  }

  /** @param {string} ending */
  #showFigures(ending) {
    this.#figuresAt = this.#lastAt;
    // Until the server has counted, a piece stands for a token.
    const tokens = this.#usage?.completion_tokens ?? this.#pieces;
    const about = this.#usage ? "" : "~";
    const cached = this.#usage?.prompt_tokens_details?.cached_tokens;
    const decodeMs = this.#lastAt - this.#firstAt;
    const rate =
      decodeMs >= MIN_TIMED_MS ? (tokens - 1) / decodeMs : tokens / (this.#lastAt - this.#sentAt);
    const figures = [
      this.#pieces > 0 && `${about}${(rate * 1000).toFixed(1)} tokens/s`,
      this.#pieces > 0 && `first token in ${((this.#firstAt - this.#sentAt) / 1000).toFixed(2)} s`,
      `${about}${tokens} ${tokens === 1 ? "token" : "tokens"}`,
      cached && `${cached} of ${this.#usage?.prompt_tokens} prompt tokens cached`,
      ending,
    ];
    const unbroken = figures.filter(Boolean).map((text) => String(text).replaceAll(" ", "\u00a0"));
    setText(this.#figures, unbroken.join("\u00a0· "));
  }
}
