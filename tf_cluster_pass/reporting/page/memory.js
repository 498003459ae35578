// Draws each device's memory over one call, against its budget.

// The charts share the height of the graph beside them.
const CHART_HEIGHT = Math.min(260, Math.max(104, 520 / data.memory.length - 52));
const CHART = { height: CHART_HEIGHT, top: 20, side: 5 };
// A budget further above the peak than this would flatten the curve, so it is left off the scale.
const LARGEST_BUDGET_TO_PEAK = 4;

function plotMemory(device, plot, readout, lastPosition) {
  const { bytes, words } = device;
  const points = device.points.length
    ? device.points
    : [{ at: 0, bytes: bytes.peak, words: words.peak, node: device.peakNode }];
  const [left, right] = [CHART.side, plot.clientWidth - CHART.side];
  const showsBudget = !bytes.peak || bytes.budget <= LARGEST_BUDGET_TO_PEAK * bytes.peak;
  const ceiling = Math.max(1, bytes.peak, showsBudget ? bytes.budget : bytes.peak * 1.25);
  const x = (at) => left + (right - left) * at / lastPosition;
  const y = (size) => CHART.height - (CHART.height - CHART.top) * size / ceiling;
  const band = (kind, low, high) =>
    svg("rect", { class: kind, x: left, width: right - left, y: y(high), height: y(low) - y(high) });
  const text = (kind, atX, atY, label) => svg("text", { class: `halo ${kind}`, x: atX, y: atY }, label);

  const steps = points.map((point) => `H${x(point.at)}V${y(point.bytes)}`).join("");
  const curve = `M${left},${y(Math.min(bytes.weights, points[0].bytes))}${steps}H${right}`;
  const peak = points.reduce((best, point) => (point.bytes > best.bytes ? point : best));
  const peakIsLeft = x(peak.at) < (left + right) / 2;
  const budgetY = showsBudget ? y(bytes.budget) : CHART.top;
  const cursor = svg("line", { class: "cursor", y1: CHART.top, y2: y(0), visibility: "hidden" });

  plot.replaceChildren();
  fill(
    plot,
    {},
    svg("path", { class: "used", d: `${curve}V${y(0)}H${left}Z` }),
    band("weights", 0, bytes.weights),
    showsBudget && band("headroom", Math.max(0, bytes.budget - bytes.headroom), bytes.budget),
    svg("path", { class: "curve", d: curve }),
    showsBudget && svg("line", { class: "budget", x1: left, x2: right, y1: budgetY, y2: budgetY }),
    text(
      peakIsLeft ? "right" : "",
      peakIsLeft ? right : left,
      budgetY - 5,
      `budget ${words.budget}${showsBudget ? "" : ", far above this scale"}`,
    ),
    y(0) - y(bytes.weights) > 17 &&
      svg("text", { x: left + 6, y: y(0) - 5 }, `weights ${words.weights}`),
    bytes.peak > 0 && svg("circle", { class: "peak", cx: x(peak.at), cy: y(peak.bytes), r: 4 }),
    bytes.peak > 0 && text(
      peakIsLeft ? "" : "right",
      x(peak.at) + (peakIsLeft ? 7 : -7),
      labelHeight(y(peak.bytes), budgetY, showsBudget),
      `peak ${words.peak}`,
    ),
    cursor,
  );

  const atRest = bytes.peak ? `Peak at ${device.peakNode || "the start"}` : "Not used";
  readout.textContent = atRest;
  plot.onpointermove = (event) => {
    const pointerX = event.clientX - plot.getBoundingClientRect().left;
    const point = points.findLast((candidate) => x(candidate.at) <= pointerX) ?? points[0];
    fill(cursor, { x1: x(point.at), x2: x(point.at), visibility: "visible" });
    readout.textContent = `${point.words} at ${point.node}`;
  };
  plot.onpointerleave = () => {
    fill(cursor, { visibility: "hidden" });
    readout.textContent = atRest;
  };
}

// Above the peak, unless the budget's line would run through the words.
function labelHeight(peakY, budgetY, showsBudget) {
  return showsBudget && budgetY < peakY && peakY - budgetY < 18 ? budgetY - 5 : peakY - 5;
}

function memoryChart(device, lastPosition) {
  const { bytes, words } = device;
  const isOver = bytes.peak + bytes.headroom > bytes.budget;
  const share = bytes.budget ? ` (${Math.round(100 * bytes.peak / bytes.budget)}%)` : "";
  const plot = svg("svg", {
    height: CHART.height,
    role: "img",
    "aria-label": `Memory of ${device.name} over one call`,
  });
  const readout = html("summary", { class: "faint" });
  const tensorColumns = [["Largest at the peak", "name"], ["Type", ""], ["Kind", ""], ["Size", "number"]];
  const binColumns = [["Allocations from", ""], ["Count", "number"], ["In all", "number"]];
  const headroom = bytes.headroom ? `, of which ${words.headroom} is kept free` : "";
  const chart = html(
    "div",
    { class: "chart", style: deviceStyle(device.name) },
    html(
      "div",
      { class: "bar" },
      html("h3", {}, deviceLabel(device.name)),
      html("span", { class: isOver ? "end bad" : "end" }, `${words.peak} of ${words.budget}${share}`),
    ),
    plot,
    html(
      "details",
      {},
      readout,
      html("p", {}, `Weights ${words.weights}. Budget ${words.budget} (${device.source})${headroom}.`),
      device.tensors.length && table(tensorColumns, device.tensors),
      device.bins.length && table(binColumns, device.bins),
    ),
  );
  return { chart, redraw: () => plotMemory(device, plot, readout, lastPosition) };
}

function showMemory() {
  byId("memory").hidden = !data.memory.length;
  const lastPosition = Math.max(1, ...data.memory.map(({ points }) => points.at(-1)?.at ?? 0));
  const charts = data.memory.map((device) => memoryChart(device, lastPosition));
  byId("charts").append(...charts.map(({ chart }) => chart));
  const redraw = () => charts.forEach((chart) => chart.redraw());
  redraw();
  new ResizeObserver(redraw).observe(byId("charts"));
}
