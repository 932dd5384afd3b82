import { useEffect, useRef } from "react";

// On a phone, Enter is the only way to a new line, and focus would bring up a keyboard over the chat.
const hasKeyboard = matchMedia("(hover: hover)").matches;

export function Composer({ label, draft, onChange, onSend, canSend, children }) {
  const box = useRef(null);
  useEffect(() => {
    if (hasKeyboard) box.current.focus();
    box.current.selectionStart = box.current.value.length;
  }, []);
  const isReady = canSend && !["", draft.original].includes(draft.text.trim());

  function submit(event) {
    event.preventDefault();
    if (isReady) onSend();
  }
  function onKeyDown(event) {
    if (hasKeyboard && event.key === "Enter" && !event.shiftKey && !event.nativeEvent.isComposing) submit(event);
  }

  return (
    <form className="composer" onSubmit={submit}>
      <textarea
        ref={box}
        rows={1}
        aria-label={label}
        placeholder={label}
        value={draft.text}
        onChange={(event) => onChange({ ...draft, text: event.target.value })}
        onKeyDown={onKeyDown}
      />
      {children}
      <button type="submit" className="primary" disabled={!isReady}>
        Send
      </button>
    </form>
  );
}
