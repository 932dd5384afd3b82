// Nothing that moves, appears or changes takes a click that was meant for what was there before.

const CONTROLS = "form[data-rpc] button:not([data-undo]), [data-each], [data-pick], [data-pick-all]";
const UNSTEADY_MS = 800;
const NUDGE_PX = 24;
const timers = new WeakMap();
let pointer = null;
let underPointer = null;

/** What a card says that can change while it waits. */
export const factsAround = (control) =>
  [...(control.closest("article")?.querySelectorAll("[data-fact]") ?? [])].map((each) => each.textContent).join("\n");

/** Makes a change to the page. One that is `unbidden` comes from the server, and not from this person's own click. */
export function steadily(change, unbidden) {
  const before = new Map([...document.querySelectorAll(CONTROLS)].map((control) => [control, appearance(control)]));
  change();
  const pointedAt = pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest(CONTROLS);
  for (const control of document.querySelectorAll(CONTROLS)) {
    if (before.get(control) === appearance(control)) continue;
    control.ariaDisabled = "true";
    clearTimeout(timers.get(control));
    timers.set(
      control,
      setTimeout(() => (control.ariaDisabled = null), UNSTEADY_MS),
    );
    // Someone who has looked away may click much later, without moving.
    if (unbidden && control === pointedAt) underPointer = { control, ...pointer };
  }
}

/** Stops such a click before anything else hears of it, and calls `explain` unless it was half of a double click. */
export function refuseStrayClicks(explain) {
  document.addEventListener("pointermove", ({ clientX, clientY, pointerType }) => {
    pointer = pointerType === "touch" ? null : { x: clientX, y: clientY };
    if (underPointer && Math.hypot(clientX - underPointer.x, clientY - underPointer.y) > NUDGE_PX) underPointer = null;
  });
  const refuse = (event) => {
    const control = event.target.closest(CONTROLS);
    const isRepeat = event.detail > 1;
    if (!control || !(isRepeat || control.ariaDisabled || (event.detail && control === underPointer?.control))) return;
    event.preventDefault();
    event.stopPropagation();
    underPointer = null;
    if (!isRepeat) explain();
  };
  document.addEventListener("click", refuse, { capture: true });
}

function appearance(control) {
  const { x, y } = control.getBoundingClientRect();
  return [Math.round(x), Math.round(y), control.textContent, factsAround(control)].join("\n");
}
