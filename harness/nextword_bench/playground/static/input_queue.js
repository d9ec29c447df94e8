// Applies word requests, and the text that is typed after them, in order, however slowly a model responds.
//
// An entry is either `{ text }` or a word request, `{ label, modelName, getSuggestion }`.
// `getSuggestion` resolves to the argument of `Editor.insertWord`, or rejects with the reason that there is none.

const TEXT_INPUT_TYPES = ["insertText", "insertFromPaste", "insertLineBreak"];

export class InputQueue {
  #entries = []; // the first is always a word request that is in progress
  #editorState = null; // the text and selection to which that request applies
  #editor;
  #statusLine;
  #requestPredictions;

  constructor(editor, statusLine, requestPredictions) {
    this.#editor = editor;
    this.#statusLine = statusLine;
    this.#requestPredictions = requestPredictions;
  }

  get isPending() {
    return this.#entries.length > 0;
  }

  requestWord(request) {
    this.cancelIfCursorMoved();
    this.#entries.push(request);
    if (this.#entries.length === 1) this.#processEntries();
    this.#renderStatus();
  }

  handleBeforeInput(event) {
    this.cancelIfCursorMoved();
    const isText = TEXT_INPUT_TYPES.includes(event.inputType), text = event.data ?? "\n";
    if (!this.isPending) {
      if (isText && this.#editor.typeAfterWord(text)) event.preventDefault();
    } else if (event.cancelable && (isText || ["deleteContentBackward", "historyUndo"].includes(event.inputType))) {
      event.preventDefault();
      if (isText) this.#entries.push({ text });
      else this.#entries.pop();
    } else {
      this.cancelRequests();
    }
    this.#renderStatus();
  }

  // Discards the word requests, and types the queued text.
  cancelRequests() {
    if (!this.isPending) return;
    for (const { text } of this.#entries.splice(0)) if (text) this.#editor.typeText(text);
    this.#renderStatus("Pending words were canceled.");
  }

  // The queued text goes where it was typed, and the new selection is kept.
  cancelIfCursorMoved() {
    if (!this.isPending || this.#editor.hasState(this.#editorState)) return;
    const original = this.#editorState, moved = this.#editor.state;
    if (moved.value !== original.value || !this.#entries.some(entry => entry.text)) return this.cancelRequests();
    this.#editor.selectRange(original.start, original.end);
    this.cancelRequests();
    const lengthChange = this.#editor.state.value.length - original.value.length;
    const shiftIndex = index => (index < original.end ? index : index + lengthChange);
    this.#editor.selectRange(shiftIndex(moved.start), shiftIndex(moved.end));
  }

  async #processEntries() {
    while (this.isPending) {
      const [request] = this.#entries;
      this.#editorState = this.#editor.state;
      this.#requestPredictions();
      const [{ value: suggestion, reason }] = await Promise.allSettled([request.getSuggestion()]);
      this.cancelIfCursorMoved();
      if (request !== this.#entries[0]) return; // it was canceled
      // The queue is empty during the edits, so that their input events do not count as cursor movement.
      const [, ...remainingEntries] = this.#entries.splice(0);
      if (suggestion) this.#editor.insertWord(suggestion);
      while (remainingEntries[0]?.text) this.#editor.typeText(remainingEntries.shift().text);
      this.#entries = remainingEntries;
      this.#renderStatus(reason?.message);
    }
    this.#requestPredictions();
  }

  #renderStatus(message = "") {
    this.#statusLine.classList.toggle("pending", this.isPending);
    if (!this.isPending) return this.#statusLine.replaceChildren(message);
    const entries = document.createElement("bdi");
    entries.append(...this.#entries.map(({ text, label }) =>
      text?.replaceAll("\n", "↵") ?? Object.assign(document.createElement("kbd"), { textContent: label })));
    const cancelButton = Object.assign(document.createElement("button"), { textContent: "Cancel" });
    cancelButton.onclick = () => this.cancelRequests();
    this.#statusLine.replaceChildren(`Waiting for ${this.#entries[0].modelName}: `, entries, " ", cancelButton);
  }
}
