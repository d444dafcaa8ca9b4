// Finds, builds and updates elements. Strings only ever become text nodes.

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`the page has no ${type.name} named ${id}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} [attributes]
 * @param {(Node | string)[]} [children]
 */
export function element(tag, attributes = {}, children = []) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {keyof SVGElementTagNameMap} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} [children]
 */
export function shape(tag, attributes, children = []) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {Element} T
 * @param {T} target
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
function fill(target, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) target.setAttribute(name, String(value));
  for (const child of children) target.append(child);
  return target;
}

/**
 * Leaves equal text alone, as a screen reader would announce it again.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/**
 * Makes the children of `parent`, from `start` on, equal to `wanted`. Nodes that already match
 * stay, and with them the reader's selection, focus and scroll positions.
 * @param {Node} parent
 * @param {Node[]} wanted
 * @param {number} [start]
 */
export function patch(parent, wanted, start = 0) {
  wanted.forEach((node, index) => {
    const old = parent.childNodes[start + index];
    if (!old) {
      parent.appendChild(node);
    } else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      if (node.length > old.length) old.appendData(node.data.slice(old.length));
    } else if (!old.cloneNode().isEqualNode(node.cloneNode())) {
      old.replaceWith(node);
    } else if (!old.isEqualNode(node)) {
      patch(old, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > start + wanted.length) parent.lastChild?.remove();
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
