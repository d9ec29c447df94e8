// Connects the editor, the controls and the models' panels to the server.

import { ConnectionError, fetchJson, streamJsonLines } from "./client.js";
import { Editor } from "./editor.js";
import { InputQueue } from "./input_queue.js";
import { Panel } from "./panel.js";

const POLL_INTERVAL_MS = 1000;

const [textArea, statusLine, tabModelSelect, errorBanner, form, panelGrid] =
  ["text", "status", "tab-model", "error", "strategy", "models"].map(id => document.getElementById(id));
const sliders = [...form.querySelectorAll("input")];
const editor = new Editor(textArea);
const inputQueue = new InputQueue(editor, statusLine, requestPredictions);
let panels = [];
let latestRequest = null; // its text, the controller that aborts it, and its error if it failed
let isConnected = true;

const getStrategy = () => Object.fromEntries(sliders.map(slider => [slider.id, slider.valueAsNumber]));

function requestWord(request, focusesText) {
  if (focusesText) textArea.focus({ preventScroll: true });
  const getSuggestion = () => (latestRequest.error ? Promise.reject(new Error("No word was inserted.")) : request.getSuggestion());
  inputQueue.requestWord({ ...request, getSuggestion });
}

function showError(error) {
  errorBanner.textContent = error.message;
  if (error instanceof ConnectionError) isConnected = false;
  inputQueue.cancelRequests();
}

// Replaces the panels, and returns true, if the server has other models than the page.
function updatePanels({ names, suggestion_count }) {
  if (names.length === panels.length && names.every((name, index) => name === panels[index].name)) return false;
  inputQueue.cancelRequests();
  const tabModel = tabModelSelect.value;
  panels = names.map(name => new Panel(name, { getStrategy, requestWord, showError }));
  panelGrid.replaceChildren(...panels.map(panel => panel.element));
  tabModelSelect.replaceChildren(...names.map(name => new Option(name, name, false, name === tabModel)));
  document.body.style.setProperty("--suggestion-count", suggestion_count);
  const topK = document.getElementById("top_k");
  if (Number(topK.max) !== suggestion_count) Object.assign(topK, { max: suggestion_count, value: suggestion_count });
  applySliders();
  return true;
}

// A model that has failed cannot be selected, and Tab passes to the first that has not.
function updateTabModel() {
  panels.forEach((panel, index) => (tabModelSelect.options[index].disabled = panel.hasFailed));
  if (panels[tabModelSelect.selectedIndex]?.hasFailed ?? true) tabModelSelect.selectedIndex = panels.findIndex(panel => !panel.hasFailed);
}

async function requestPredictions() {
  const text = editor.context;
  if (text === latestRequest?.text) return;
  latestRequest?.controller.abort();
  const request = (latestRequest = { text, controller: new AbortController() });
  for (const panel of panels) panel.markBusy();
  try {
    for await (const message of streamJsonLines("predictions", { text: text.toWellFormed() }, request.controller.signal)) {
      if (request !== latestRequest) return;
      if (message.names) {
        isConnected = true;
        errorBanner.textContent = "";
        updatePanels(message);
      } else {
        panels[message.model].showMessage(message);
        updateTabModel();
      }
    }
  } catch (error) {
    request.error = error;
    if (request === latestRequest) showError(error);
  }
}

// Detects that the server has stopped or restarted, even while nothing is typed.
async function pollServer() {
  try {
    if (!document.hidden && (updatePanels(await fetchJson("models")) || !isConnected)) {
      isConnected = true;
      inputQueue.cancelRequests();
      latestRequest.text = null;
      requestPredictions();
    }
  } catch (error) {
    showError(error);
  }
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

function applySliders() {
  for (const slider of sliders) slider.previousElementSibling.value = slider.value;
  for (const panel of panels) panel.updateBars();
}

function handleTextChange() {
  inputQueue.cancelIfCursorMoved();
  queueMicrotask(requestPredictions); // once for a sequence of programmatic edits
}

function handleKeyDown(event) {
  if (event.isComposing || event.shiftKey || event.ctrlKey || event.altKey || event.metaKey) return;
  const tabPanel = panels[tabModelSelect.selectedIndex];
  if (event.key === "Escape") {
    if (inputQueue.isPending) inputQueue.cancelRequests();
    else sliders[0].focus();
  } else if (event.key === "Tab" && tabPanel) {
    event.preventDefault();
    if (!(event.repeat && inputQueue.isPending)) tabPanel.requestTopWord(); // a held key must not outrun the model
  }
}

textArea.addEventListener("beforeinput", event => inputQueue.handleBeforeInput(event));
textArea.addEventListener("compositionstart", () => inputQueue.cancelRequests()); // IME input cannot be deferred
textArea.addEventListener("input", handleTextChange);
textArea.addEventListener("keydown", handleKeyDown);
document.addEventListener("selectionchange", handleTextChange);
form.addEventListener("input", applySliders);
requestPredictions();
setTimeout(pollServer, POLL_INTERVAL_MS);
