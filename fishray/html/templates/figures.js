// Enlarges the evidence frames in #list, and toggles their boxes.
{
  const [list, boxesCheckbox, zoomDialog] = ["list", "boxes", "enlarged"].map((id) => document.getElementById(id));

  function enlargeFigure(event) {
    const figure = event.target.closest("figure");
    if (!figure || (event.key && event.key !== "Enter")) return;
    zoomDialog.replaceChildren(figure.cloneNode(true));
    zoomDialog.showModal();
  }

  boxesCheckbox.addEventListener("change", () => document.body.classList.toggle("without-boxes", !boxesCheckbox.checked));
  list.addEventListener("click", enlargeFigure);
  list.addEventListener("keydown", enlargeFigure);
  zoomDialog.addEventListener("click", () => zoomDialog.close());
  document.querySelector(".controls").hidden = false;
}
