// Sorts a table.sortable by the heading that is clicked. Cells without a value stay last in both directions.
{
  const collator = new Intl.Collator(undefined, { numeric: true });

  function getSortValue(cell, isNumeric) {
    const text = cell.dataset.value ?? cell.textContent.trim();
    return isNumeric ? parseFloat(text.replaceAll(",", "").replace(/^[^\d-]+/, "")) : text;
  }

  function sortTable(heading) {
    const [table, isNumeric] = [heading.closest("table"), heading.classList.contains("number")];
    const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : !isNumeric;
    const rows = [...table.tBodies[0].rows].map((row) => [getSortValue(row.cells[heading.cellIndex], isNumeric), row]);
    const compare = (a, b) => (isAscending ? 1 : -1) * (isNumeric ? a - b : collator.compare(a, b));
    rows.sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || compare(a, b));
    table.tBodies[0].append(...rows.map(([, row]) => row));
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = isAscending ? "ascending" : "descending";
  }

  for (const heading of document.querySelectorAll(".sortable thead th")) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    heading.addEventListener("click", () => sortTable(heading));
  }
}
