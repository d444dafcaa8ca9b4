// Shows a model's Markdown as it arrives. Only marked's lexer is used, so no text is parsed as HTML.

import { element, patch } from "./dom.js";
import { Lexer } from "./vendor/marked.js";

/** @import { MarkedToken, Token, Tokens } from "./vendor/marked.js" */

const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];
/** The lexer resolves numeric references, and leaves the named ones to an HTML parser. */
const ENTITIES = new Map(
  Object.entries({
    amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0", copy: "©", reg: "®",
    deg: "°", times: "×", ndash: "–", mdash: "—", hellip: "…", larr: "←", rarr: "→",
  }),
);
/** The last block may yet join the one before it, as "2" does when it becomes "2. Item". */
const OPEN_BLOCKS = 2;
/** Drawing rests this many times as long as it took, which bounds the cost of one huge block. */
const REST_FACTOR = 10;
const MIN_REST_MS = 30;
const COPIED_MS = 1500;

export class MarkdownStream {
  element = element("div", { class: "markdown" });
  text = "";
  /** The text after the settled blocks. Only this is lexed again. */
  #open = "";
  #settledNodes = 0;
  #nextDraw = 0;
  /** @type {number | undefined} */
  #timer;

  /** @param {string} piece */
  append(piece) {
    this.text += piece;
    this.#open += piece.replaceAll("\r", "");
    this.#timer ??= setTimeout(() => this.#draw(), this.#nextDraw - performance.now());
  }

  /** Lexes the whole text once, as a link may be defined far from its use. */
  finish() {
    clearTimeout(this.#timer);
    patch(this.element, render(lex(this.text)));
  }

  #draw() {
    const started = performance.now();
    const tokens = lex(this.#open);
    const starts = tokens.flatMap((token, index) => (token.type === "space" ? [] : [index]));
    const closed = tokens.slice(0, starts.at(-OPEN_BLOCKS) ?? 0);
    const closedText = closed.map((token) => token.raw).join("");
    const nodes = tokens.map((token) => render([token]));
    patch(this.element, nodes.flat(), this.#settledNodes);
    if (this.#open.startsWith(closedText)) {
      this.#open = this.#open.slice(closedText.length);
      this.#settledNodes += nodes.slice(0, closed.length).flat().length;
    }
    // Forces the layout, so that its cost counts too.
    this.element.getBoundingClientRect();
    const now = performance.now();
    this.#nextDraw = now + Math.max(MIN_REST_MS, (now - started) * REST_FACTOR);
    this.#timer = undefined;
  }
}

/**
 * @param {string} text
 * @returns {Token[]}
 */
function lex(text) {
  try {
    return Lexer.lex(text, { gfm: true, breaks: true });
  } catch {
    // Endless nesting overflows the stack.
    return [{ type: "html", block: true, raw: text, text }];
  }
}

/**
 * @param {Token[]} tokens
 * @returns {Node[]}
 */
function render(tokens) {
  return tokens.flatMap((token) => renderToken(/** @type {MarkedToken} */ (token)));
}

/**
 * @param {MarkedToken} token
 * @returns {Node | Node[]}
 */
function renderToken(token) {
  switch (token.type) {
    case "space":
    case "def":
      return [];
    case "text":
      return token.tokens ? render(token.tokens) : new Text(resolveEntities(token.text));
    case "escape":
      return new Text(token.text);
    case "html":
      return token.block ? element("p", { class: "raw" }, [token.raw.trim()]) : new Text(token.raw);
    case "paragraph":
      return element("p", {}, render(token.tokens));
    case "heading": {
      // The page's own headings have the first two levels.
      const level = String(token.depth + 2);
      return element("p", { role: "heading", "aria-level": level }, render(token.tokens));
    }
    case "blockquote":
    case "strong":
    case "em":
    case "del":
      return element(token.type, {}, render(token.tokens));
    case "br":
    case "hr":
      return element(token.type);
    case "codespan":
      return element("code", {}, [token.text]);
    case "code":
      return codeBlock(token);
    case "list":
      return token.ordered
        ? element("ol", { start: String(token.start) }, render(token.items))
        : element("ul", {}, render(token.items));
    case "list_item":
      return element("li", token.task ? { class: "task" } : {}, render(token.tokens));
    case "checkbox":
      return element("input", { type: "checkbox", disabled: "", ...(token.checked && { checked: "" }) });
    case "table":
      return table(token);
    case "link":
      return token.autolink
        ? link(token.href, [new Text(token.text)])
        : link(resolveEntities(token.href), render(token.tokens));
    case "image":
      return link(resolveEntities(token.href), [new Text(token.text || token.href)]);
  }
}

/** @param {string} text */
function resolveEntities(text) {
  return text.replace(/&([a-z]+);/g, (reference, name) => ENTITIES.get(name) ?? reference);
}

/**
 * @param {string} address
 * @param {Node[]} label
 */
function link(address, label) {
  const url = URL.canParse(address) ? new URL(address) : undefined;
  if (!url || !LINK_PROTOCOLS.includes(url.protocol)) return label;
  return element("a", { href: url.href, target: "_blank", rel: "noopener noreferrer" }, label);
}

/** @param {Tokens.Table} token */
function table({ header, rows }) {
  /** @param {Tokens.TableCell} cell */
  const renderCell = (cell) =>
    element(cell.header ? "th" : "td", { class: cell.align ?? "left" }, render(cell.tokens));
  /** @param {Tokens.TableCell[]} cells */
  const renderRow = (cells) => element("tr", {}, cells.map(renderCell));
  const parts = [element("thead", {}, [renderRow(header)]), element("tbody", {}, rows.map(renderRow))];
  return element("div", { class: "table" }, [element("table", {}, parts)]);
}

/** @param {Tokens.Code} token */
function codeBlock({ lang, text }) {
  const code = element("code", {}, [text]);
  const button = element("button", { type: "button", class: "quiet" }, ["Copy"]);
  button.addEventListener("click", async () => {
    button.textContent = (await copy(code)) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
  const language = element("span", {}, [lang?.split(/\s/)[0] ?? ""]);
  return element("div", { class: "code" }, [
    element("div", {}, [language, button]),
    element("pre", {}, [code]),
  ]);
}

/** @param {HTMLElement} code */
async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // Over plain HTTP, only localhost has the clipboard API.
    getSelection()?.selectAllChildren(code);
    return document.execCommand("copy");
  }
}
