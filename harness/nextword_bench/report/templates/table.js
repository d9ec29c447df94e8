// A column is named by a setting, a metric or its heading, without regard to case and punctuation.
const normalizeName = name => name.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

// Returns the settings and the cells of a row as [normalized name, lower-case text] pairs.
function readFields(row, headings) {
  const settings = Object.entries(JSON.parse(row.dataset.fields)).filter(([, value]) => value !== null);
  const cells = headings.flatMap(heading => {
    // A number is compared as it is shown, so that top-3>30 refers to percent.
    const text = row.cells[heading.cellIndex].textContent;
    const value = "numeric" in heading.dataset ? String(parseFloat(text.replace(/[,<]/g, ""))) : text;
    return [heading.querySelector(".sort").textContent, heading.dataset.metric].map(name => [name, value]);
  });
  const normalizeFields = fields => fields.map(([name, value]) => [normalizeName(name), String(value).toLowerCase()]);
  return { settings: normalizeFields(settings), all: normalizeFields([...settings, ...cells]) };
}

// Returns a predicate on a row's fields. NAME may be the start of a name in `names`, as "new" is of "new_tokens".
function parseTerm(term, names) {
  const [, typedName, operator, expected] = term.match(/^([^<>=]+)([<>]=?|=)(.*)$/) ?? [];
  const prefix = normalizeName(typedName ?? "");
  const name = prefix && (names.includes(prefix) ? prefix : names.find(name => name.startsWith(prefix)));
  if (!name) {
    // Other text must start a word of a value, so that "ok" does not match "hf-lookup".
    const pattern = new RegExp(`(?<![\\p{L}\\p{N}])${term.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")}`, "u");
    return fields => fields.settings.some(([, value]) => pattern.test(value));
  }
  const matches = value => {
    const difference = parseFloat(value) - Number(expected);
    if (operator === "=") return Number(value) === Number(expected) || [value, ...value.split(",")].includes(expected);
    return (operator[0] === "<" ? difference < 0 : difference > 0) || (operator.length > 1 && difference === 0);
  };
  return fields => !expected || fields.all.some(([fieldName, value]) => fieldName === name && matches(value));
}

for (const full of document.querySelectorAll(".full")) {
  const body = full.querySelector("tbody"), rows = [...body.rows], search = full.querySelector("[type=search]");
  const order = new Intl.Collator("en", { numeric: true }).compare;

  for (const button of full.querySelectorAll(".sort")) button.onclick = () => {
    const heading = button.closest("th"), sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const numeric = "numeric" in heading.dataset;
    const key = cell => numeric ? cell.dataset.value ?? "" : cell.textContent;
    const keyed = rows.map(row => [key(row.cells[heading.cellIndex]), row]);
    // Empty cells come last, either way.
    keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * (numeric ? a - b : order(a, b)));
    body.replaceChildren(...keyed.map(([, row]) => row));
  };

  let fieldsByRow, names; // read on first use
  function applyFilter() {
    fieldsByRow ??= rows.map(row => readFields(row, [...full.querySelectorAll("th")]));
    names ??= [...new Set(fieldsByRow.flatMap(fields => fields.all.map(([name]) => name)))];
    const predicates = search.value.toLowerCase().split(/\s+/).filter(Boolean).map(term => parseTerm(term, names));
    rows.forEach((row, index) => row.hidden = !predicates.every(predicate => predicate(fieldsByRow[index])));
    full.querySelector("output").value = `${rows.filter(row => !row.hidden).length} of ${rows.length}`;
  }
  search.oninput = applyFilter;
  // After Back or a reload, the browser restores the text without an input event.
  addEventListener("pageshow", () => setTimeout(() => search.value && applyFilter()));

  full.querySelector(".download").onclick = () => {
    const lines = [...body.rows].filter(row => !row.hidden).map(row => row.dataset.csv);
    const file = new Blob(["\ufeff", full.dataset.header, ...lines], { type: "text/csv" }); // Excel needs the mark
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: `${full.id}.csv` }).click();
  };
}
