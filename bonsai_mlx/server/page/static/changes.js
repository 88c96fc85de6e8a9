// Whoever changes something that is shown says so here, and the page is drawn once for them all.

const changes = new EventTarget();

export const changed = () => changes.dispatchEvent(new Event("change"));

export function drawOnChange(draw) {
  let frame;
  changes.addEventListener("change", () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  });
}
