// The one line that says how an action went.

const TOAST_MS = 4000;
let timer;

/** An error stays until it is clicked, or until the next action. */
export function tell(text, isError = false) {
  const toast = document.getElementById("toast");
  toast.textContent = text ?? "";
  toast.className = isError ? "bad" : "";
  toast.hidden = !text;
  clearTimeout(timer);
  if (!isError) timer = setTimeout(() => (toast.hidden = true), TOAST_MS);
}
