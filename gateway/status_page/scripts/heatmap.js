// Draws tokens by layer and expert, and reads out the cell under the pointer or the arrow keys.

import { partsOf, setText, showList } from "./dom.js";
import { counted } from "./format.js";

const HOTTEST = 4; // times an even share. On a scale of square roots, even is then the middle
const SHADES = 128; // on each side of the middle
const MOST_TICKS = 8;

const parts = partsOf("load");
let map = null;
let chosen = null; // [row, expert]

/** RGBA from no tokens to the hottest, through the style sheet's three colours. */
function palette() {
  const style = getComputedStyle(parts.root);
  const [none, even, most] = ["none", "even", "most"].map((name) =>
    style.getPropertyValue(`--heat-${name}`).match(/\w\w/g).map((hex) => parseInt(hex, 16)),
  );
  return Array.from({ length: 2 * SHADES + 1 }, (_, shade) => {
    const [from, to, along] = shade < SHADES ? [none, even, shade] : [even, most, shade - SHADES];
    return [...from.map((value, channel) => value + ((to[channel] - value) * along) / SHADES), 255];
  });
}

/** As a multiple of what each expert would have if the layer's work were even. */
const shareOf = (row, expert) => map.tokens[row][expert] / (map.means[row] || 1);

/** Returns the busiest cell, or null if all are empty. */
function draw() {
  const [colours, image] = [palette(), new ImageData(map.width, map.height)];
  let [busiest, most] = [null, 0];
  for (let row = 0; row < map.height; row++) {
    for (let expert = 0; expert < map.width; expert++) {
      const share = shareOf(row, expert);
      const shade = Math.round(2 * SHADES * Math.sqrt(Math.min(1, share / HOTTEST)));
      image.data.set(colours[shade], 4 * (row * map.width + expert));
      if (share > most) [busiest, most] = [[row, expert], share];
    }
  }
  Object.assign(parts.canvas, { width: map.width, height: map.height });
  parts.canvas.getContext("2d").putImageData(image, 0, 0);
  return busiest;
}

function showTicks(axis, length, first) {
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2(length / MOST_TICKS)));
  const indices = Array.from({ length: Math.ceil(length / stride) }, (_, tick) => tick * stride);
  showList(axis, "tick", indices, ({ root }, index) => {
    setText(root, String(first + index));
    root.style.setProperty("--at", `${(100 * (index + 0.5)) / length}%`);
  });
}

function describe([row, expert]) {
  const figures = `${counted(map.tokens[row][expert], "token")}, ${shareOf(row, expert).toFixed(1)}×`;
  return `layer ${map.firstLayer + row}, expert ${expert}: ${figures}`;
}

function choose(cell) {
  const within = (index, length) => Math.max(0, Math.min(length - 1, Math.floor(index)));
  chosen = cell && [within(cell[0], map.height), within(cell[1], map.width)];
  parts.cursor.hidden = !chosen;
  if (chosen) {
    parts.cursor.style.top = `${(100 * chosen[0]) / map.height}%`;
    parts.cursor.style.left = `${(100 * chosen[1]) / map.width}%`;
    setText(parts.reading, `In ${describe(chosen)}`);
  } else {
    setText(parts.reading, map.busiest ? `The busiest is ${describe(map.busiest)}` : "No tokens yet");
  }
}

export function showHeatmap(tokens, firstLayer) {
  const [height, width] = [tokens.length, tokens[0].length];
  const means = tokens.map((row) => row.reduce((sum, each) => sum + each, 0) / width);
  map = { tokens, firstLayer, height, width, means };
  map.busiest = draw();
  parts.root.style.setProperty("--layers", height);
  parts.root.style.setProperty("--experts-per-layer", width);
  showTicks(parts.layers, height, firstLayer);
  showTicks(parts.experts, width, 0);
  choose(chosen);
}

parts.canvas.onpointermove = parts.canvas.onpointerdown = ({ offsetX, offsetY, target }) =>
  choose([(offsetY / target.clientHeight) * map.height, (offsetX / target.clientWidth) * map.width]);
parts.canvas.onpointerleave = ({ pointerType }) => {
  if (pointerType === "mouse") choose(null); // a finger leaves as soon as it is lifted
};
parts.scroller.onblur = () => choose(null);
parts.scroller.onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!move || event.altKey || event.metaKey) return;
  event.preventDefault();
  choose(chosen?.map((index, axis) => index + move[axis] * (event.shiftKey ? 10 : 1)) ?? [0, 0]);
  parts.cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  setText(parts.spoken, describe(chosen));
};
