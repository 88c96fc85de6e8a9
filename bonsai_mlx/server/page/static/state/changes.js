// Redraws the page after changes of state, at most once for each animation frame.

const changes = new EventTarget();

export const changed = () => changes.dispatchEvent(new Event("change"));

export function drawOnChange(draw) {
  let frame;
  changes.addEventListener("change", () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  });
}
