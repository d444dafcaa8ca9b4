// Starts the page, and runs what belongs to neither the chat nor the pool.

import { onKeyNeeded } from "./api.js";
import { refreshModels, startChat } from "./chat.js";
import { byId } from "./dom.js";
import { startPool } from "./pool.js";

const viewButtons = [...document.querySelectorAll("button")].filter((b) => b.closest("nav"));

/**
 * A narrow screen has room for one view at a time.
 * @param {string} view
 */
function show(view) {
  document.body.dataset.view = view;
  for (const button of viewButtons) {
    button.setAttribute("aria-pressed", String(button.value === view));
  }
}

/**
 * @param {boolean} refused
 * @returns {Promise<string>}
 */
function askForKey(refused) {
  const dialog = byId("key-dialog", HTMLDialogElement);
  const input = byId("key", HTMLInputElement);
  byId("key-error", HTMLElement).textContent = refused ? "The server refused that key." : "";
  input.value = "";
  dialog.showModal();
  return new Promise((resolve) => {
    // Nothing works without a key, so a dismissed dialog comes back with the next refusal.
    dialog.onclose = () => resolve(input.validity.valid ? input.value.trim() : "");
    byId("key-form", HTMLFormElement).onsubmit = (event) => {
      event.preventDefault();
      dialog.close();
    };
  });
}

for (const button of viewButtons) button.addEventListener("click", () => show(button.value));
byId("new-chat", HTMLButtonElement).addEventListener("click", () => show("chat"));
onKeyNeeded(askForKey);
startChat();
startPool(refreshModels);
