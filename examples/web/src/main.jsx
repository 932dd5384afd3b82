import { generateId } from "ai";
import { useEffect, useRef, useState, useSyncExternalStore } from "react";
import { createRoot } from "react-dom/client";
import { Composer } from "./composer.jsx";
import { useConversation } from "./conversation.js";
import { Question, Reply } from "./messages.jsx";
import "./style.css";

const SLOW_MS = 8000;

function Chat({ id }) {
  const conversation = useConversation(id);
  const { messages, connection, notice, working, draft } = conversation;
  const scroller = useRef(null);

  function send() {
    conversation.send();
    scroller.current.scrollTop = 0; // It is laid out from the bottom, so this is its end.
  }
  function startNewChat() {
    if (working) conversation.stop();
    location.hash = generateId();
  }

  return (
    <>
      <header>
        <h1>Shop support</h1>
        <button type="button" onClick={startNewChat} disabled={!messages.length}>
          New chat
        </button>
      </header>
      <main ref={scroller}>
        <div role="log" aria-busy={conversation.isBusy}>
          {connection === "loading" && <p className="hint">Loading…</p>}
          {connection === "online" && !messages.length && (
            <div className="welcome">
              <h2>How can we help?</h2>
              <p>Try “Refund $5 of order 7”, or “What time is it?”. A refund of over $20 needs a manager.</p>
            </div>
          )}
          {messages.map((message, index) => {
            const Message = message.role === "user" ? Question : Reply;
            return <Message key={message.id} message={message} later={messages.slice(index + 1)} chat={conversation} />;
          })}
          {connection === "online" && (conversation.isBusy || working) && <Progress reply={working} />}
        </div>
      </main>
      <footer>
        {connection === "offline" ? (
          <p role="alert">We cannot reach the chat, and are trying again. Nothing that you wrote is lost.</p>
        ) : (
          notice && <p role="alert">{notice}</p>
        )}
        <Composer
          label="Message"
          draft={draft}
          onChange={conversation.setDraft}
          onSend={send}
          canSend={conversation.canAct}
        >
          {working && connection === "online" && (
            <button type="button" onClick={conversation.stop}>
              Stop
            </button>
          )}
        </Composer>
      </footer>
    </>
  );
}

function Progress({ reply }) {
  const [stalled, setStalled] = useState(null);
  useEffect(() => {
    const timer = setTimeout(() => setStalled(reply), SLOW_MS);
    return () => clearTimeout(timer);
  }, [reply]);
  let text = reply ? "Working…" : "Sending…";
  if (stalled === reply) text = "This is taking longer than usual…";
  if (reply?.metadata.state === "retrying") text = "The assistant is having trouble, and will try again…";
  return (
    <p role="status" className="hint progress">
      {text}
    </p>
  );
}

// The chat's id is in the address, so a reload keeps the chat, and Back undoes New chat.
function onAddressChange(changed) {
  addEventListener("hashchange", changed);
  return () => removeEventListener("hashchange", changed);
}

function chatId() {
  if (!location.hash) history.replaceState(null, "", `#${generateId()}`);
  return location.hash.slice(1);
}

function App() {
  const id = useSyncExternalStore(onAddressChange, chatId);
  return <Chat key={id} id={id} />;
}

createRoot(document.getElementById("chat")).render(<App />);
