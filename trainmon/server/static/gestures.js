// Turns mouse, touch and keys into calls on a chart. Places are shares of its width and height.

const DRAG_PIXELS = 8; // less is a click or a tap
const WHEEL_PIXELS = 200; // that zoom by a factor of e
const PAN_SHARE = 0.25;
const PAGE_POINTS = 25;

export const KEYS_HELP =
  "Left and right arrows move between values. Up and down go to the highest and the lowest. " +
  "Plus and minus zoom, shift with an arrow pans, and zero shows the whole run.";

const KEYS = {
  ArrowLeft: (chart, shift) => (shift ? chart.axis.pan(-PAN_SHARE) : chart.moveCursor(-1)),
  ArrowRight: (chart, shift) => (shift ? chart.axis.pan(PAN_SHARE) : chart.moveCursor(1)),
  ArrowUp: (chart) => chart.pointAtExtreme(1),
  ArrowDown: (chart) => chart.pointAtExtreme(-1),
  PageUp: (chart) => chart.moveCursor(-PAGE_POINTS),
  PageDown: (chart) => chart.moveCursor(PAGE_POINTS),
  Home: (chart) => chart.moveCursor(-Infinity),
  End: (chart) => chart.moveCursor(Infinity),
  Escape: (chart) => chart.dropCursor(),
  "+": (chart) => chart.zoomAtCursor(1 / 2),
  "=": (chart) => chart.zoomAtCursor(1 / 2),
  "-": (chart) => chart.zoomAtCursor(2),
  0: (chart) => chart.axis.showAll(),
};

export function connectGestures(canvas, chart) {
  const pressed = new Map(); // each pointer's latest clientX
  let dragStart = null;

  const across = (clientX) => {
    const { left, width } = canvas.getBoundingClientRect();
    return Math.min(Math.max((clientX - left) / width, 0), 1);
  };
  const point = ({ clientX, clientY }) => {
    const { bottom, height } = canvas.getBoundingClientRect();
    chart.pointNear(across(clientX), (bottom - clientY) / height);
  };
  const dragged = ({ clientX }) =>
    dragStart !== null && Math.abs(clientX - dragStart) >= DRAG_PIXELS
      ? [across(dragStart), across(clientX)].sort((a, b) => a - b)
      : null;
  const pinch = ({ pointerId, clientX }) => {
    const [, other] = [...pressed].find(([id]) => id !== pointerId);
    const [before, now] = [pressed.get(pointerId), clientX].map((x) => Math.abs(x - other));
    if (Math.min(before, now) < DRAG_PIXELS || before === now) return;
    chart.axis.zoom(before / now, chart.axis.at(across(other)));
  };

  canvas.onpointerdown = (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, event.clientX);
    dragStart = pressed.size === 1 ? event.clientX : null;
    chart.select(null);
    point(event);
  };
  canvas.onpointermove = (event) => {
    if (pressed.size === 2 && pressed.has(event.pointerId)) pinch(event);
    else point(event);
    if (pressed.has(event.pointerId)) pressed.set(event.pointerId, event.clientX);
    chart.select(dragged(event));
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const range = event.type === "pointerup" && dragged(event);
    pressed.delete(event.pointerId);
    dragStart = null;
    chart.select(null);
    if (range) chart.axis.show(...range.map((share) => chart.axis.at(share)));
    if (range || event.type === "pointercancel") chart.dropCursor();
  };
  // A finger leaves as soon as it is lifted, and what it tapped should stay.
  canvas.onpointerleave = ({ pointerType }) => pointerType === "touch" || chart.dropCursor();
  canvas.onblur = () => chart.dropCursor();
  canvas.ondblclick = () => chart.axis.showAll();

  // The plain wheel scrolls the page. A pinch on a touchpad comes as the wheel with Ctrl.
  canvas.onwheel = (event) => {
    const sideways = event.deltaX || (event.shiftKey ? event.deltaY : 0);
    if (event.ctrlKey || event.metaKey) {
      const factor = Math.exp(event.deltaY / WHEEL_PIXELS);
      chart.axis.zoom(factor, chart.axis.at(across(event.clientX)));
    } else if (Math.abs(sideways) >= Math.abs(event.deltaY)) {
      chart.axis.pan(sideways / canvas.clientWidth);
    } else return;
    event.preventDefault();
  };
  canvas.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEYS, event.key)) return;
    event.preventDefault();
    KEYS[event.key](chart, event.shiftKey);
  };
}
