// Draws the clusters as a graph. The boxes come with their places; this adds curves and zoom.

const BOX_HEIGHT = { cluster: 46, fold: 46, nodes: 36, body: 36 };
const MARGIN = 12;
const SMALLEST_LEGIBLE_SCALE = 0.72;
const LABEL_HEIGHT = 14;
const LABEL_STOPS = [0.5, 0.15, 0.85, 0.35, 0.65]; // along a curve, the best first

function drawBox(box, onChoose) {
  const [width, height] = [box.width, BOX_HEIGHT[box.kind]];
  const [left, top] = [box.x - width / 2, box.y - height / 2];
  const rect = (kind, shift = 0) =>
    svg("rect", { class: kind, x: left + shift, y: top + shift, width, height, rx: 7 });
  const text = (kind, x, dy, words, limit) =>
    words && svg("text", { class: kind, x, y: box.y + dy }, shorten(words, limit));
  const [start, end] = [left + 10, left + width - 10];
  const device = box.device.replace(/^\/job:|task:|device:/g, "");
  const letters = Math.floor((width - 10) / 7.8);
  const labels = box.kind === "cluster" || box.kind === "fold"
    ? [
      text("title", start, -4, box.title, 18),
      text("right", end, -4, device, 11),
      text("faint", start, 13, box.caption, 30),
      text("faint right", end, 13, box.backend, 8),
    ]
    : [
      text("title centre", box.x, -3, box.title, letters),
      text("faint centre", box.x, 11, box.caption, letters + 2),
    ];
  const tip = [box.title, box.caption, box.device, box.backend].filter(Boolean).join("\n");
  const element = svg(
    "g",
    {
      class: `box ${box.kind}`,
      style: deviceStyle(box.device),
      tabindex: 0,
      role: "button",
      onclick: () => onChoose(box, element),
      onkeydown: (event) => event.key === "Enter" && onChoose(box, element),
    },
    svg("title", {}, tip),
    box.kind === "fold" && rect("pile", 4),
    rect("ground"),
    rect("face"),
    ...labels,
  );
  return element;
}

// Where an arrow meets a box: off centre, towards the side that it comes from.
function port(box, towardsX, side) {
  const reach = box.width / 2 - 12;
  const x = box.x + reach * Math.tanh((towardsX - box.x) / (2.2 * reach));
  return [x, box.y + side * BOX_HEIGHT[box.kind] / 2];
}

function drawArrow(arrow, boxes, taken) {
  const upwards = arrow.from > arrow.to;
  const top = boxes[Math.min(arrow.from, arrow.to)];
  const bottom = boxes[Math.max(arrow.from, arrow.to)];
  const aside = upwards && !arrow.via.length ? 140 : 0; // clear of the arrow the other way
  const points = [
    port(top, (arrow.via.at(0)?.[0] ?? bottom.x) + aside, 1),
    ...arrow.via.flatMap(([x, y]) => [[x, y - 20], [x, y + 20]]),
    port(bottom, (arrow.via.at(-1)?.[0] ?? top.x) + aside, -1),
  ];
  if (upwards) points.reverse();
  const [tipX, tipY] = points.pop();
  const base = tipY + (upwards ? 7 : -7);
  points.push([tipX, base]);
  const curves = points.slice(1).map(([x, y], i) => {
    const middle = (points[i][1] + y) / 2;
    return `C${points[i][0]},${middle} ${x},${middle} ${x},${y}`;
  });
  const kind = `arrow ${arrow.kind}${upwards ? " upwards" : ""}`;
  const line = svg(
    "g",
    { class: kind },
    svg("title", {}, arrow.label),
    svg("path", { d: `M${points[0]}${curves.join("")}` }),
    svg("polygon", { points: `${tipX},${tipY} ${tipX - 4},${base} ${tipX + 4},${base}` }),
  );
  const spot = arrow.label && claimSpot(arrow, points, taken);
  return { line, label: spot && drawLabel(arrow.label, spot, kind) };
}

function drawLabel(words, { x, y, width }, kind) {
  const height = LABEL_HEIGHT;
  const ground = svg("rect", { class: "ground", x: x - width / 2, y: y - height / 2, width, height, rx: 4 });
  return svg("g", { class: kind }, ground, svg("text", { class: "centre", x, y: y + 4 }, words));
}

// The first place between two rows that no other label covers. A transfer's size is always shown.
function claimSpot(arrow, points, taken) {
  const width = 6.6 * arrow.label.length;
  const stretches = points.flatMap((start, i) => (i % 2 ? [] : [[start, points[i + 1]]]));
  const spots = LABEL_STOPS.flatMap((t) => stretches.map((ends) => ({ ...onCurve(ends, t), width })));
  const covered = ({ x, y }) => taken.reduce((area, other) => {
    const across = (width + other.width) / 2 + 2 - Math.abs(other.x - x);
    return area + Math.max(0, across) * Math.max(0, LABEL_HEIGHT - Math.abs(other.y - y));
  }, 0);
  const best = spots.reduce((first, second) => (covered(second) < covered(first) ? second : first));
  if (covered(best) && arrow.kind !== "transfer") return null;
  taken.push(best);
  return best;
}

// A point of the Bezier curve that drawArrow lays between two points.
function onCurve([[x0, y0], [x1, y1]], t) {
  return { x: x0 + (x1 - x0) * t * t * (3 - 2 * t), y: y0 + (y1 - y0) * t * (1.5 - 1.5 * t + t * t) };
}

function showGraphs(onSelect) {
  const [canvas, drawing, choice] = ["canvas", "drawing", "graph-choice"].map(byId);
  let trail = []; // the drawings that were opened on the way to the current one
  let bounds;
  let scale;

  function zoom(newScale) {
    scale = Math.min(3, Math.max(0.08, newScale));
    fill(drawing, { width: bounds.width * scale, height: bounds.height * scale });
    canvas.scrollLeft = (canvas.scrollWidth - canvas.clientWidth) / 2;
  }

  const fittingScale = () =>
    Math.min(1.1, (canvas.clientWidth - 2) / bounds.width, (canvas.clientHeight - 2) / bounds.height);

  function frame() {
    const { x, y, width, height } = drawing.getBBox();
    bounds = { width: width + 2 * MARGIN, height: height + 2 * MARGIN };
    fill(drawing, { viewBox: [x - MARGIN, y - MARGIN, bounds.width, bounds.height].join(" ") });
    zoom(Math.max(SMALLEST_LEGIBLE_SCALE, fittingScale()));
    canvas.scrollTop = 0;
  }

  function choose(box, element) {
    if (box.opens !== undefined) return open([...trail, box.opens]);
    drawing.querySelector(".chosen")?.classList.remove("chosen");
    element.classList.add("chosen");
    return onSelect(box.title, box.units);
  }

  function open(newTrail) {
    trail = newTrail;
    const { boxes, arrows, note } = data.drawings[trail.at(-1)];
    const labelSpots = [];
    const transfersFirst = [...arrows].sort((a, b) => (b.kind === "transfer") - (a.kind === "transfer"));
    const drawn = transfersFirst.map((arrow) => drawArrow(arrow, boxes, labelSpots));
    drawing.replaceChildren(
      ...drawn.map(({ line }) => line).reverse(),
      ...boxes.map((box) => drawBox(box, choose)),
      ...drawn.map(({ label }) => label).filter(Boolean),
    );
    const devices = new Set(boxes.map((box) => box.device));
    const loops = arrows.some((arrow) => arrow.from > arrow.to) ? " Dashed arrows lead back up." : "";
    byId("legend").replaceChildren(
      ...[...colours.keys()].filter((name) => name && devices.has(name)).map(deviceLabel),
      html("span", { class: "faint" }, `Dashed boxes are in no cluster. Bold arrows cross devices.${loops}`),
    );
    byId("graph-note").textContent = boxes.length ? note : "This graph has only variables, constants and unused nodes.";
    byId("graph-back").hidden = trail.length < 2;
    choice.value = trail.findLast((index) => index < data.graphs.length);
    frame();
  }

  data.graphs.forEach(({ name, clusters }, index) =>
    choice.append(html("option", { value: index }, `${shorten(name, 60)} (${clusters})`)));
  choice.hidden = data.graphs.length < 2;
  choice.onchange = () => open([Number(choice.value)]);
  byId("graph-back").onclick = () => open(trail.slice(0, -1));
  byId("zoom-in").onclick = () => zoom(scale * 1.25);
  byId("zoom-out").onclick = () => zoom(scale / 1.25);
  byId("zoom-fit").onclick = () => zoom(fittingScale());
  if (data.graphs.length) open([0]);
  // In a notebook this runs before the frame has a size, and so nothing could be measured yet.
  const sized = new ResizeObserver(() => {
    if (!canvas.clientWidth) return;
    sized.disconnect();
    frame();
  });
  sized.observe(canvas);
}
