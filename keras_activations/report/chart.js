// One tensor in one phase over time: percentile bands, or a statistic's line.

const MARGIN = { left: 46, right: 8, top: 28, bottom: 20 };
const BAND_OPACITIES = [0.12, 0.22, 0.34];

function drawChart(host, { width, height }, { phase, rows, stat, axis, steps, began }) {
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const stepX = (step) =>
    steps[0] === steps[1] ? (left + right) / 2 : left + ((step - steps[0]) / (steps[1] - steps[0])) * (right - left);
  const x = (column) => stepX((phase.first[column] + phase.last[column]) / 2);
  const y = (value) => bottom - 3 - clamp(axis.share(value), -0.02, 1.02) * (bottom - top - 6);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${stat}, ${phase.name}` });

  svg.append(shape("text", { class: "phase", x: left, y: 16 }, phase.name));
  for (const tick of axis.ticks) {
    svg.append(
      shape("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      shape("text", { class: "tick", x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, formatValue(tick, 5)),
    );
  }
  const stepTicks = steps[0] === steps[1] ? [steps[0]] : roundTicks(...steps, Math.max(2, (right - left) / (steps[1] < 1000 ? 45 : 70)), 1);
  for (const tick of stepTicks) {
    const anchor = stepX(tick) > right - 14 ? "end" : "middle";
    const label = stepTicks.length > 1 ? formatStep(tick) : `step ${formatStep(tick)}`;
    svg.append(shape("text", { x: stepX(tick), y: height - 5, "text-anchor": anchor }, label));
  }
  svg.append(...bandShapes(rows, x, y), ...edgeMarks(rows, axis, x, { right, top, bottom }));
  for (const step of began.filter((step) => step >= steps[0] && step <= steps[1])) {
    svg.append(shape("line", { class: "began", x1: stepX(step), x2: stepX(step), y1: top, y2: bottom }));
  }

  const cursor = shape("line", { class: "cursor", y1: top, y2: bottom, visibility: "hidden" });
  const present = [...rows[0].keys()].filter((column) => !Number.isNaN(rows[0][column]));
  svg.append(cursor);
  svg.onpointermove = (event) => {
    const at = event.clientX - svg.getBoundingClientRect().left;
    const column = present.reduce((best, c) => (Math.abs(x(c) - at) < Math.abs(x(best) - at) ? c : best));
    filled(cursor, { x1: x(column), x2: x(column), visibility: "visible" }, []);
    showTooltip(event, [`${phase.name}, ${formatColumn(phase, column)}`, ...readout(rows, stat, column)]);
  };
  svg.onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    hideTooltip();
  };
  host.replaceChildren(svg);
}

function bandShapes(rows, x, y) {
  const middle = rows.length >> 1;
  // A step without neighbours gets some width, or it could not be seen.
  const stretches = stretchesOf(rows[middle]).map((columns) => {
    if (columns.length > 1) return columns.map((column) => [x(column), column]);
    const half = rows[0].length === 1 ? 16 : 3;
    return [-half, half].map((shift) => [x(columns[0]) + shift, columns[0]]);
  });
  const trace = (points, row) => points.map(([at, column]) => `${at.toFixed(1)},${y(row[column]).toFixed(1)}`).join("L");
  const bands = BAND_OPACITIES.slice(0, middle).map((opacity, band) => {
    const outline = (points) => `M${trace(points, rows[band])}L${trace([...points].reverse(), rows.at(-1 - band))}Z`;
    return shape("path", { class: "band", opacity, d: stretches.map(outline).join("") });
  });
  const line = stretches.map((points) => `M${trace(points, rows[middle])}`).join("");
  return [...bands, shape("path", { class: "line", d: line })];
}

// Marks the steps that the axis cannot show, and says how far they go.
function edgeMarks(rows, axis, x, { right, top, bottom }) {
  const [lows, highs] = [rows[0], rows.at(-1)];
  const where = (row, test) => [...row.keys()].filter((column) => test(row[column]));
  const above = where(highs, (value) => Number.isFinite(value) && value > axis.high);
  const below = where(lows, (value) => value < axis.low);
  const marks = [
    ["beyond", above, `${top - 7}l4,7h-8z`],
    ["beyond", below, `${bottom + 6}l4,-7h-8z`],
    ["not-finite", where(highs, (value) => value === Infinity), `${top}m-3,-3l6,6m0,-6l-6,6`],
  ]
    .filter(([, columns]) => columns.length)
    .map(([name, columns, outline]) => shape("path", { class: name, d: columns.map((c) => `M${x(c)},${outline}`).join("") }));
  const reach = [];
  if (below.length) reach.push(`▼ ${formatValue(Math.min(...below.map((column) => lows[column])))}`);
  if (above.length) reach.push(`▲ ${formatValue(Math.max(...above.map((column) => highs[column])))}`);
  if (reach.length) marks.push(shape("text", { class: "reach", x: right, y: 16, "text-anchor": "end" }, reach.join(" ")));
  return marks;
}

function readout(rows, stat, column) {
  if (rows.length === 1) return [`${stat}: ${formatValue(rows[0][column], 4)}`];
  const names = { 0: "min", 50: "median", 100: "max" };
  return index.percentiles
    .map((percent, i) => `${(names[percent] ?? `${percent}%`).padEnd(7)}${formatValue(rows[i][column], 4)}`)
    .reverse();
}
