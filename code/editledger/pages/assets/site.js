// The pages read without this. It filters, sorts and compares on the index, and opens folded detail for print.
let opened = [];
addEventListener("beforeprint", () => {
  opened = [...document.querySelectorAll("details:not([open])")];
  for (const fold of opened) fold.open = true;
});
addEventListener("afterprint", () => {
  for (const fold of opened) fold.open = false;
});

// The address holds the index's whole state, so a reload, the back button and a copied link all keep it.
const form = document.querySelector("#filters");
if (form) {
  const table = document.querySelector("#entries");
  const rows = [...table.tBodies[0].rows];
  const buttons = [...table.tHead.querySelectorAll("button")];
  const fields = [...form.querySelectorAll("[name]")];
  const { compare } = new Intl.Collator("en", { numeric: true });
  const bare = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}\s]/gu, ""); // so that GPT-2 finds gpt2
  const texts = new Map(rows.map((row) => [row, bare(`${Object.values(row.dataset).join(" ")} ${row.textContent}`)]));
  const asked = () => new URLSearchParams(location.search);
  const paired = () => (asked().get("compare") ?? "").split(",").filter(Boolean).slice(-2);

  const filter = () => {
    const { search, ...wanted } = Object.fromEntries(new FormData(form));
    const words = bare(search).split(/\s+/);
    for (const row of rows) {
      row.hidden =
        !words.every((word) => texts.get(row).includes(word)) ||
        Object.entries(wanted).some(([field, value]) => value && row.dataset[field] !== value);
    }
    form.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };

  const sort = () => {
    const order = asked().get("sort") ?? "-time";
    const sign = order.startsWith("-") ? -1 : 1;
    const button = buttons.find(({ value }) => value === order.replace(/^-/, ""));
    if (!button) return;
    table.tHead.querySelector("[aria-sort]").removeAttribute("aria-sort");
    button.parentElement.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const ascending = (a, b) => compare(a.dataset[button.value], b.dataset[button.value]) || compare(a.dataset.name, b.dataset.name);
    table.tBodies[0].append(...rows.sort((a, b) => sign * ascending(a, b)));
  };

  const pair = () => {
    const names = paired();
    for (const row of rows) row.querySelector("input").checked = names.includes(row.dataset.name);
    const chosen = names.flatMap((name) => rows.filter((row) => row.dataset.name === name));
    const summaries = chosen.map((row) => row.querySelector("template").content.cloneNode(true));
    document.querySelector("#pair").replaceChildren(...(chosen.length === 2 ? summaries : []));
  };

  const remember = (key, value) => {
    const address = new URL(location);
    if (value) address.searchParams.set(key, value);
    else address.searchParams.delete(key);
    history.replaceState(null, "", address);
  };

  const restore = () => {
    for (const field of fields) field.value = asked().get(field.name) ?? "";
    filter();
    sort();
    pair();
  };

  for (const part of [form, ...table.querySelectorAll("label")]) part.hidden = false;
  restore();
  addEventListener("pageshow", restore);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    remember(target.name, target.value);
    filter();
  });
  table.addEventListener("change", ({ target }) => {
    const others = paired().filter((name) => name !== target.value);
    remember("compare", (target.checked ? [...others, target.value] : others).slice(-2).join(","));
    pair();
    if (paired().length === 2) document.querySelector("#pair").scrollIntoView({ block: "nearest" });
  });
  for (const button of buttons) {
    button.addEventListener("click", () => {
      const ascending = button.parentElement.getAttribute("aria-sort") === "ascending";
      remember("sort", ascending ? `-${button.value}` : button.value);
      sort();
    });
  }
}
