// Edits the text area: word insertion, the spacing after a word, undo and scrolling.
// The spacing before a word is determined by the server, because it is part of the model's context.

const WORD_START = /^[\p{L}\p{N}]/u;
const WORD_END = /[\p{L}\p{M}\p{N}]$/u;
const WORD_SUFFIX = /^(?:[\p{L}\p{M}\p{N}\u200c\u200d]|['’](?=[\p{L}\p{N}]))*/u;
const CLOSING_PUNCTUATION = /^[.,;:!?…%”»›،؛؟।。，、！？\p{Pe}]/u;
const ATTACHED_PUNCTUATION = /^(?:[\/\p{Pd}]|["'’](?![\p{L}\p{N}]))/u; // a connector, or a closing quote
const MAX_UNDO_STEPS = 1000; // the depth of Chromium's undo stack

const isSameState = (a, b) => a.value === b.value && a.start === b.start && a.end === b.end;

export class Editor {
  #textArea;
  #insertion = null; // the state after the latest inserted word, and whether a space was added after that word
  #undoStates = []; // the state before each replacement, and the range that it replaced

  constructor(textArea) {
    this.#textArea = textArea;
    textArea.addEventListener("input", event => {
      if (event.inputType === "historyUndo") this.#restoreSelection();
      if (event.inputType !== "insertText") this.#insertion = null;
    });
  }

  get state() {
    const { value, selectionStart: start, selectionEnd: end } = this.#textArea;
    return { value, start, end };
  }

  // The text that the models continue. An inserted word is complete, even if punctuation took the place of its space.
  get context() {
    const { value, start } = this.state;
    return value.slice(0, start) + this.#deferredSpace;
  }

  hasState(state) {
    return isSameState(this.state, state);
  }

  selectRange(start, end) {
    this.#textArea.setSelectionRange(start, end);
  }

  // Replaces the word at the cursor, of which `prefix` is the part before the cursor.
  insertWord({ word, separator, prefix }) {
    const { value, start, end } = this.state;
    const isInsideWord = start === end ? prefix !== "" : WORD_END.test(value.slice(0, end));
    const wordEnd = end + (isInsideWord ? value.slice(end).match(WORD_SUFFIX)[0].length : 0);
    const followingText = value.slice(wordEnd);
    const hasSpace = !CLOSING_PUNCTUATION.test(followingText) && !ATTACHED_PUNCTUATION.test(followingText);
    const text = this.#deferredSpace + separator + word + (hasSpace ? " " : "");
    this.#replaceRange(start - prefix.length, wordEnd + followingText.startsWith(" "), text);
    this.#insertion = { ...this.state, hasSpace };
  }

  typeText(text) {
    if (!this.typeAfterWord(text)) this.#replaceRange(this.state.start, this.state.end, text);
  }

  // Types `text` and returns true if it directly follows an inserted word and changes the space after it.
  typeAfterWord(text) {
    if (!this.#isAfterInsertion) return false;
    const { value, start, hasSpace } = this.#insertion;
    this.#insertion = null;
    const quoteCount = value.slice(value.lastIndexOf("\n", start - 1) + 1, start).split('"').length - 1;
    const isClosing = CLOSING_PUNCTUATION.test(text) || (text === '"' && quoteCount % 2 === 1);
    if (hasSpace && isClosing) {
      const keepsSpace = /^\S/.test(value.slice(start)); // the space also separates the following word
      this.#replaceRange(start - 1, start - keepsSpace, text);
    } else if (!hasSpace && WORD_START.test(text)) {
      this.#replaceRange(start, start, ` ${text}`);
    } else {
      return hasSpace && text === " ";
    }
    return true;
  }

  get #isAfterInsertion() {
    return this.#insertion !== null && this.hasState(this.#insertion);
  }

  get #deferredSpace() {
    return this.#isAfterInsertion && !this.#insertion.hasSpace ? " " : "";
  }

  #replaceRange(start, end, text) {
    const focusedElement = document.activeElement;
    this.#undoStates = [...this.#undoStates.slice(-MAX_UNDO_STEPS), { before: this.state, start, end }];
    this.#textArea.focus({ preventScroll: true });
    this.#startUndoStep(start, end);
    document.execCommand("insertText", false, text); // unlike setRangeText, it can be undone
    this.#startUndoStep(this.state.start, this.state.end);
    this.#scrollToCursor();
    focusedElement?.focus({ preventScroll: true });
  }

  // A browser merges consecutive insertions into one undo step unless the selection changes between them.
  #startUndoStep(start, end) {
    this.selectRange(0, 0);
    this.selectRange(start, end);
  }

  // Undo selects the replaced range, which the next keystroke would overwrite.
  #restoreSelection() {
    const entry = this.#undoStates.findLast(({ before, start, end }) => this.hasState({ value: before.value, start, end }));
    if (entry) this.selectRange(entry.before.start, entry.before.end);
  }

  // A text area does not expose its cursor's coordinates, so a hidden copy of the preceding text is measured.
  #scrollToCursor() {
    const textArea = this.#textArea;
    const copy = Object.assign(document.createElement("textarea"), { className: "measurement", value: this.context });
    copy.style.width = `${textArea.clientWidth}px`;
    textArea.after(copy);
    const lineBottom = copy.scrollHeight; // includes the padding
    copy.value = "";
    const lineTop = lineBottom - copy.scrollHeight;
    copy.remove();
    textArea.scrollTop = Math.min(lineTop, Math.max(textArea.scrollTop, lineBottom - textArea.clientHeight));
  }
}
