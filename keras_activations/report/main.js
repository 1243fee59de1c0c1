// Wires the controls to the drawings.

function start() {
  byId("glance").hidden = byId("layers").hidden = false;
  for (const id of ["glance-stat", "glance-kind", "glance-phase", "glance-expand"]) byId(id).onchange = drawGlance;
  byId("cards-stat").onchange = byId("cards-axis").onchange = byId("cards-filter").oninput = buildCards;
  byId("cards-kind").onchange = (event) => {
    chooseKind(event.target.value);
    buildCards();
  };
  document.querySelectorAll("#findings button").forEach((button, i) => {
    const { path } = findings[i];
    button.disabled = !tensors.some((tensor) => tensor.path === path);
    button.onclick = () => goToLayer(path);
  });
  addEventListener("beforeprint", () => drawCards([...undrawn.keys()]));
  addEventListener("scroll", hideTooltip);

  // Also fires when a notebook first gives the frame a size.
  let drawnWidth = 0;
  function drawForWidth() {
    const width = byId("glance").clientWidth;
    if (!width || width === drawnWidth) return;
    drawnWidth = width;
    drawGlance();
    buildCards();
  }
  drawForWidth();
  new ResizeObserver(() => requestAnimationFrame(drawForWidth)).observe(byId("glance"));
}

if (tensors.length) start();
