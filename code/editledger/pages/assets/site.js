// The pages read without this. It filters and sorts the index, and opens folded detail for print.
let opened = [];
addEventListener("beforeprint", () => {
  opened = [...document.querySelectorAll("details:not([open])")];
  for (const fold of opened) fold.open = true;
});
addEventListener("afterprint", () => {
  for (const fold of opened) fold.open = false;
});

const form = document.querySelector("#filters");
if (form) {
  const table = document.querySelector("#entries");
  const rows = [...table.tBodies[0].rows];

  const filter = () => {
    const { search, ...wanted } = Object.fromEntries(new FormData(form));
    const words = search.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const text = row.textContent.toLowerCase();
      row.hidden =
        !words.every((word) => text.includes(word)) ||
        Object.entries(wanted).some(([field, value]) => value && row.dataset[field] !== value);
    }
    form.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  form.hidden = false;
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", filter);

  const { compare } = new Intl.Collator("en", { numeric: true });
  for (const button of table.tHead.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      const heading = button.parentElement;
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      table.tHead.querySelector("[aria-sort]").removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort((a, b) => sign * compare(a.dataset[button.value], b.dataset[button.value]));
      table.tBodies[0].append(...rows);
    });
  }
}
