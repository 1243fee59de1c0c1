// Building the page. Names only ever enter it as text nodes.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Keeps the current choice where it is still offered, and else takes the first preferred one.
function offer(select, choices, preferred = []) {
  const chosen = [select.value, ...preferred, ...choices].find((choice) => choices.includes(choice));
  select.replaceChildren(...choices.map((choice) => new Option(choice, choice)));
  select.value = chosen;
  select.disabled = choices.length < 2;
  return chosen;
}

function formatValue(value, digits = 3) {
  if (Number.isNaN(value)) return "not logged";
  if (!Number.isFinite(value)) return "not finite";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  return plain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

const formatStep = (step) => step.toLocaleString("en-US");

function formatColumn(phase, column) {
  const [first, last] = [phase.first[column], phase.last[column]];
  return first === last ? `step ${formatStep(first)}` : `steps ${formatStep(first)} to ${formatStep(last)}`;
}

function showTooltip(event, lines) {
  const tooltip = byId("tooltip");
  tooltip.textContent = lines.join("\n");
  tooltip.hidden = false;
  tooltip.style.left = "0"; // measured where the window's edge cannot squeeze it
  const beside = (at, size, room) => Math.max(0, at + 14 + size < room ? at + 14 : at - 14 - size);
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, document.documentElement.clientWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}
