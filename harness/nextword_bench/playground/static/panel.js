// One model's panel: its suggestions, their sampling probabilities and the score of the text.

import { fetchJson } from "./client.js";
import { formatLogProbability, formatLoss, formatNumber, formatPercent } from "./format.js";

const cloneTemplate = id => document.getElementById(id).content.firstElementChild.cloneNode(true);

// Returns a note if words of equal probability make the filters' result differ from what their settings suggest.
function describeTie(words, probabilities, topK) {
  const keptWords = words.filter((_, index) => probabilities[index] > 0);
  if (keptWords.length > topK) return `Top-k is ${topK}, but ${keptWords.length} words remain: it keeps all that tie for rank ${topK}.`;
  const splitsTie = words.some((word, index) => probabilities[index] === 0 && word.probability === keptWords.at(-1).probability);
  return splitsTie ? "Top-p is reached among tied words, so it keeps only some of them." : "";
}

export class Panel {
  hasFailed = false; // whether the model did not load or its process exited
  #result = Promise.withResolvers(); // resolves to the first message for the current text: suggestions or an error
  #hasResult = false;
  #visibleWords = []; // the words in the list, which may be an earlier text's
  #sampleCount = 0;
  #page;

  // `page` provides `getStrategy()`, `requestWord(request, focusesText)` and `showError(error)`.
  constructor(name, page) {
    this.name = name;
    this.#page = page;
    this.element = cloneTemplate("model");
    this.#find("h2").textContent = this.element.ariaLabel = name;
    // After a key press the button keeps the focus, so that the key can be pressed again.
    this.#find(".sample").onclick = event => this.#requestWord("Sample", words => this.#sampleWord(words), event.detail > 0);
  }

  markBusy() {
    this.#result = Promise.withResolvers();
    this.#hasResult = false;
    this.#find("ol").ariaBusy = this.#find("dl").ariaBusy = true;
    this.#find(".sample").disabled = this.hasFailed;
  }

  showMessage(message) {
    if (message.error) this.#showError(message);
    else if (message.score) this.#showScore(message.score);
    else this.#showWords(message);
    this.#hasResult = true;
    this.#result.resolve(message);
  }

  requestTopWord() {
    this.#requestWord("Tab", words => words[0]);
  }

  updateBars() {
    if (this.#visibleWords.length) this.#sampleWord(this.#visibleWords).catch(this.#page.showError);
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }

  #requestWord(label, selectWord, focusesText = true) {
    const getSuggestion = async () => {
      const { error, words, prefix } = await this.#result.promise;
      if (error) throw new Error(`No word was inserted: ${this.name} failed.`);
      const suggestion = words.length ? await selectWord(words) : null;
      if (suggestion === null) throw new Error(`No word was inserted: ${this.name} has no suggestion.`);
      if (!suggestion) throw new Error(`No word was inserted: ${this.name} no longer suggests “${label}”.`);
      return { ...suggestion, prefix };
    };
    this.#page.requestWord({ label, modelName: this.name, getSuggestion }, focusesText);
  }

  // Resolves to a sample from `words`, and shows their sampling probabilities unless a later request was sent.
  async #sampleWord(words) {
    const requestNumber = ++this.#sampleCount, strategy = this.#page.getStrategy();
    const { probabilities, index: sampledIndex } = await fetchJson("sample", { probabilities: words.map(word => word.probability), strategy });
    if (requestNumber === this.#sampleCount && words === this.#visibleWords) {
      this.#find("ol").querySelectorAll("button").forEach((button, index) => {
        button.querySelector(".bar").style.width = `${100 * probabilities[index]}%`;
        button.querySelector(".sampling").textContent = formatPercent(probabilities[index]);
        button.classList.toggle("filtered", probabilities[index] === 0);
      });
      this.#find(".tie").textContent = describeTie(words, probabilities, strategy.top_k);
    }
    return words[sampledIndex];
  }

  #showWords({ words, prefix, latency_ms, description }) {
    this.#setFailed(false);
    this.#find(".error").textContent = "";
    this.#find(".description").textContent = description;
    this.#find(".latency").textContent = `Latency ${formatNumber(latency_ms)} ms`;
    this.#renderWords(words, prefix ? `No suggestion starts with “${prefix}”.` : "No suggestions.");
    this.updateBars();
  }

  #showScore({ logprob, token_count, unknown_count }) {
    if (!token_count) return this.#renderScore(["–", "–", 0]);
    const tokens = unknown_count ? `${token_count}, ${unknown_count} unknown` : token_count;
    this.#renderScore([formatLogProbability(Number(logprob)), formatLoss(-logprob / token_count), tokens]);
  }

  #showError({ error, is_fatal = false }) {
    this.#find(".error").textContent = error;
    this.#renderScore(["–", "–", "–"]);
    if (this.#hasResult && !is_fatal) return; // only the score failed
    this.#setFailed(is_fatal);
    this.#find(".sample").disabled = true;
    this.#find(".latency").textContent = is_fatal ? "Unavailable" : "";
    this.#renderWords([], "");
  }

  #setFailed(hasFailed) {
    this.hasFailed = this.#find(".sample").disabled = hasFailed;
    this.element.classList.toggle("failed", hasFailed);
  }

  #renderScore(values) {
    this.element.querySelectorAll("dd").forEach((cell, index) => (cell.textContent = values[index]));
    this.#find("dl").ariaBusy = false;
  }

  // The buttons are reused, so that the focus is preserved and the bars are animated.
  #renderWords(words, emptyMessage) {
    const list = this.#find("ol");
    this.#visibleWords = words;
    while (list.children.length > words.length) list.lastChild.remove();
    words.forEach(({ word, probability }, index) => {
      const button = (list.children[index] ?? list.appendChild(cloneTemplate("word"))).firstChild;
      button.querySelector("bdi").textContent = word;
      button.querySelector(".model").textContent = formatPercent(probability);
      button.querySelector(".sampling").textContent = "";
      button.title = `${word}: model probability ${formatLogProbability(Math.log(probability))}`;
      button.onclick = () => this.#requestWord(word, currentWords => currentWords.find(item => item.word === word));
    });
    if (!words.length) this.#find(".tie").textContent = "";
    list.dataset.empty = emptyMessage;
    list.ariaBusy = false;
  }
}
