// Builds elements. Children that are strings become text nodes, so a name is never parsed as markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const colours = new Map(data.colours);
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en-US");

function fill(element, attributes = {}, ...children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
const svg = (tag, ...rest) =>
  fill(document.createElementNS(byId("drawing").namespaceURI, tag), ...rest);

const deviceStyle = (device) => `--device:${colours.get(device)}`;

function deviceLabel(device) {
  const dot = html("span", { class: "dot" });
  return html("span", { class: "device", style: deviceStyle(device) }, dot, device || "any");
}

// Drops the middle of a long name: its ends tell the most.
function shorten(text, width) {
  const head = Math.floor((width - 1) / 2);
  return text.length <= width ? text : `${text.slice(0, head)}\u2026${text.slice(head + 1 - width)}`;
}

// Each column is [heading, class]; each row holds one string or element for each column.
function table(columns, rows) {
  const line = (tag, cells) =>
    html("tr", {}, ...cells.map((cell, i) => html(tag, { class: columns[i][1] }, cell)));
  const head = html("thead", {}, line("th", columns.map(([heading]) => heading)));
  return html("table", {}, head, html("tbody", {}, ...rows.map((row) => line("td", row))));
}

// Adds a table that only ever builds the rows of one page. Returns a function that sets its items.
function pagedTable(section, columns, pageSize, cellsOf) {
  const holder = html("div", { class: "rows" });
  const position = html("span", { class: "faint", role: "status" });
  const previous = html("button", { onclick: () => show(start - pageSize) }, "Previous");
  const next = html("button", { onclick: () => show(start + pageSize) }, "Next");
  const pager = html("div", { class: "pager" }, position, previous, next);
  let items = [];
  let start = 0;

  function show(newStart) {
    start = newStart;
    const end = Math.min(start + pageSize, items.length);
    holder.replaceChildren(table(columns, items.slice(start, end).map(cellsOf)));
    position.textContent = items.length
      ? `${number(start + 1)} to ${number(end)} of ${number(items.length)}`
      : "Nothing matches.";
    previous.disabled = start === 0;
    next.disabled = end === items.length;
    pager.hidden = items.length > 0 && items.length <= pageSize;
  }

  section.append(holder, pager);
  return (newItems) => {
    items = newItems;
    show(0);
  };
}
