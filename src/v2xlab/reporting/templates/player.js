// Draws one slot of each policy's episode, from the data of `player.build_player_data`.
const data = JSON.parse(document.getElementById("episode-data").textContent);
const slider = document.getElementById("episode-time");
const button = document.getElementById("episode-play");
const panels = [...document.querySelectorAll("#episode figure")];
const [[west, south], [east, north]] = data.corners;
const [SUCCESS, FAILURE, IDLE] = ["#00875a", "#d0021b", "#9a9a9a"];
const backdrop = new Image();

function createPainter(canvas) {
  const context = canvas.getContext("2d");
  const [width, height] = [canvas.width / 2, canvas.height / 2];
  context.setTransform(2, 0, 0, 2, 0, 0);
  context.drawImage(backdrop, 0, 0, width, height);
  const toCanvas = ([x, y]) => [(x - west) / (east - west) * width, (north - y) / (north - south) * height];
  const drawPath = (colour, lineWidth, path) => {
    Object.assign(context, { fillStyle: colour, strokeStyle: colour, lineWidth });
    context.beginPath();
    path();
    lineWidth ? context.stroke() : context.fill();
  };
  const tracePolyline = (points) => () => points.forEach((point) => context.lineTo(...point));
  return {
    dot: (position, colour, radius) => drawPath(colour, 0, () => context.arc(...toCanvas(position), radius, 0, 7)),
    ring: (position, colour, fraction, radius = 7) =>
      drawPath(colour, 2.5, () => context.arc(...toCanvas(position), radius, -Math.PI / 2, Math.PI * (2 * fraction - 0.5))),
    square: (position, colour) => drawPath(colour, 0, () => context.rect(...toCanvas(position).map((x) => x - 5), 10, 10)),
    line: (from, to, colour, lineWidth) => drawPath(colour, lineWidth, tracePolyline([toCanvas(from), toCanvas(to)])),
    station(position) {
      const [x, y] = toCanvas(position);
      drawPath("#000", 0, tracePolyline([[x, y - 9], [x + 8, y + 6], [x - 8, y + 6]]));
    },
  };
}

function drawLinks(painter, policy, frame, positions) {
  const { links, colours } = data;
  painter.station(data.station);
  colours.forEach((colour, band) => painter.square(positions[2 * links + band], colour));
  policy.band[frame].forEach((band, link) => {
    const [transmitter, receiver] = [positions[link], positions[links + link]];
    const load = policy.loadPercent[frame][link] / 100;
    const colour = band < 0 ? IDLE : colours[band];
    const width = band < 0 ? 0.6 : Math.max(1.2, 4.5 - policy.backoffDb[frame][link] / 6);
    painter.line(transmitter, receiver, colour, width);
    painter.dot(transmitter, colour, 4);
    if (load === 0) painter.dot(receiver, SUCCESS, 8);
    else if (data.hasPayload) {
      painter.ring(receiver, frame === data.timesMs.length - 1 ? FAILURE : "#c8c8c8", 1);
      painter.ring(receiver, SUCCESS, 1 - load);
    } else painter.ring(receiver, colour, 1, 4);
  });
  const delivered = policy.loadPercent[frame].filter((load) => load === 0).length;
  const progress = data.hasPayload ? `${delivered} of ${links} delivered` : `V2V ${policy.v2vMbps[frame].toFixed(1)} Mbps`;
  return `${progress}, V2I ${policy.v2iMbps[frame].toFixed(1)} Mbps`;
}

function drawPackets(painter, policy, frame, positions) {
  for (const [transmitter, band, received, missed] of policy.packets[frame]) {
    received.forEach((x) => painter.line(positions[transmitter], positions[x], data.colours[band], 0.8));
    received.forEach((x) => painter.dot(positions[x], SUCCESS, 3));
    missed.forEach((x) => painter.ring(positions[x], FAILURE, 1, 4));
  }
  policy.packets[frame].forEach(([transmitter, band]) => painter.dot(positions[transmitter], data.colours[band], 7));
  const countReceivers = (part) => policy.packets.slice(0, frame + 1).flat().reduce((sum, x) => sum + x[part].length, 0);
  return `${countReceivers(2)} received and ${countReceivers(3)} missed so far`;
}

function draw() {
  const frame = slider.valueAsNumber;
  const positions = data.positions[Math.min(frame, data.positions.length - 1)];
  document.getElementById("episode-clock").textContent = `${data.timesMs[frame]} ms`;
  data.policies.forEach((policy, index) => {
    const painter = createPainter(panels[index].querySelector("canvas"));
    positions.filter(Boolean).forEach((position) => painter.dot(position, "#777", 1.6));
    const drawFrame = policy.packets ? drawPackets : drawLinks;
    panels[index].querySelector("output").textContent = drawFrame(painter, policy, frame, positions);
  });
}

let timer = null;
button.onclick = () => {
  const step = () => {
    slider.value = (slider.valueAsNumber + 1) % data.timesMs.length;
    draw();
  };
  timer = timer ? clearInterval(timer) : setInterval(step, 120);
  button.textContent = timer ? "Pause" : "Play";
};
slider.oninput = backdrop.onload = draw;
backdrop.src = data.backdrop;
