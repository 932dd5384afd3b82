// A stand-in for a web page, around a real chat client. It reads one action a line from stdin, and answers each with
// what the page then shows: {shown: [[kind, ...], ...], error}.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const LOCATE = { name: "locate", description: "Where the user is.", parameters: { type: "object", properties: {} } };
const HERE = { city: "Oslo" };
const QUESTIONS = ["sign_in", "ask_user", "open_page"];
const client = process.argv[2];
const library = await import(client === "ag-ui" ? "@ag-ui/client" : client);

class AiSdkPage {
  constructor({ url, id, token, query }) {
    this.api = `${url}/chat/help`;
    this.headers = { authorization: `Bearer ${token}` };
    const state = {
      status: "ready",
      messages: [],
      pushMessage: (message) => (state.messages = [...state.messages, message]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
      snapshot: structuredClone,
    };
    this.chat = new (class extends library.AbstractChat {})({
      id,
      state,
      transport: new library.DefaultChatTransport({ api: this.api + query, headers: this.headers, body: { tools: [LOCATE] } }),
      onToolCall: ({ toolCall }) => {
        if (QUESTIONS.includes(toolCall.toolName)) return;
        this.chat.addToolOutput({ tool: toolCall.toolName, toolCallId: toolCall.toolCallId, output: HERE });
      },
      sendAutomaticallyWhen: (all) =>
        !this.holdsAnswers &&
        (library.lastAssistantMessageIsCompleteWithToolCalls(all) ||
          library.lastAssistantMessageIsCompleteWithApprovalResponses(all)),
    });
  }
  get error() {
    return this.chat.error?.message;
  }
  async idle() {
    // The SDK sends answers on its own, after the call that gave them has returned.
    do await sleep(5);
    while (["submitted", "streaming"].includes(this.chat.status));
  }
  send(text, file) {
    const files = file && [{ type: "file", mediaType: file.type, filename: file.name, url: `data:${file.type};base64,${file.data}` }];
    return this.chat.sendMessage({ text, files });
  }
  decide(approved, reason) {
    const { approval } = this.chat.lastMessage.parts.find((part) => part.state === "approval-requested");
    return this.chat.addToolApprovalResponse({ id: approval.id, approved, reason });
  }
  answer(output) {
    const { type, toolCallId } = this.chat.lastMessage.parts.findLast((part) => QUESTIONS.includes(part.type.slice("tool-".length)));
    const given = output === null ? { state: "output-error", errorText: "Declined." } : { output };
    return this.chat.addToolOutput({ tool: type.slice("tool-".length), toolCallId, ...given });
  }
  async decideAndSend(approved, text) {
    this.holdsAnswers = true;
    await this.decide(approved);
    await this.idle();
    this.holdsAnswers = false;
    return this.send(text);
  }
  edit(old, text) {
    const { id } = this.chat.messages.find((message) => message.parts.some((part) => part.text === old));
    return this.chat.sendMessage({ text, messageId: id });
  }
  submit() {
    return this.chat.sendMessage();
  }
  regenerate() {
    return this.chat.regenerate();
  }
  resume() {
    return this.chat.resumeStream();
  }
  async reload() {
    await this.chat.stop();
    const stored = await (await fetch(`${this.api}/${this.chat.id}/messages`, { headers: this.headers })).json();
    this.chat.messages = await library.validateUIMessages({ messages: stored });
    await this.resume();
  }
  shown() {
    const said = (role, part) => {
      if (part.type === "text") return [[role, part.text]];
      if (part.type === "reasoning") return [["reasoning", part.text]];
      if (part.type === "file") return [["file", part.mediaType]];
      if (part.type === "source-url") return [["source", part.url, part.title]];
      if (!part.toolCallId) return [];
      const states = { "approval-requested": "asks", "output-denied": "failed", "output-error": "failed" };
      return [[part.type.slice("tool-".length), part.input, states[part.state] ?? part.output ?? null]];
    };
    return this.chat.messages.flatMap(({ role, parts }) => parts.flatMap((part) => said(role, part)));
  }
}

class AgUiPage {
  constructor({ url, id, token }) {
    const headers = { authorization: `Bearer ${token}` };
    this.agent = new library.HttpAgent({ url: `${url}/ag-ui/help`, threadId: id, headers });
  }
  async idle() {}
  async run(options) {
    let pending = [];
    this.error = undefined;
    const subscriber = {
      onRunErrorEvent: ({ event }) => void (this.error = event.message),
      onRunFinishedEvent: ({ pendingToolCallIds }) => void (pending = pendingToolCallIds ?? []),
    };
    const resume = this.agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" }));
    this.running = this.agent.runAgent({ tools: [LOCATE], resume, ...options }, subscriber);
    await this.running.catch((error) => (this.error = error.message));
    pending = pending.filter((id) => !this.questions().some((call) => call.id === id));
    for (const toolCallId of pending) {
      this.agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content: JSON.stringify(HERE) });
    }
    if (pending.length) await this.run();
  }
  send(text, file) {
    const source = file && { type: "data", value: file.data, mimeType: file.type };
    const type = file?.type.startsWith("image/") ? "image" : "document";
    const content = file ? [{ type, source, metadata: { filename: file.name } }, { type: "text", text }] : text;
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return this.run();
  }
  decide(approved, reason) {
    const [{ id }] = this.agent.pendingInterrupts;
    return this.run({ resume: [{ interruptId: id, status: "resolved", payload: { approved, reason } }] });
  }
  questions() {
    return this.agent.messages.flatMap(({ toolCalls = [] }) => toolCalls).filter((call) => QUESTIONS.includes(call.function.name));
  }
  answer(output) {
    const given = output === null ? { content: "", error: "Declined." } : { content: JSON.stringify(output) };
    this.agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId: this.questions().at(-1).id, ...given });
    return this.run();
  }
  decideAndSend(approved, text) {
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
    return this.decide(approved);
  }
  edit(old, text) {
    const { messages } = this.agent;
    const index = messages.findIndex((message) => message.content === old);
    const { id } = messages[index];
    this.agent.setMessages([...messages.slice(0, index), { id, role: "user", content: text }]);
    return this.run();
  }
  regenerate() {
    const { messages } = this.agent;
    this.agent.setMessages(messages.slice(0, messages.findLastIndex((message) => message.role === "user") + 1));
    return this.run();
  }
  resume() {
    return this.run();
  }
  async reload() {
    const kept = structuredClone(this.agent.messages);
    this.agent.abortRun();
    await this.running.catch(() => {});
    this.agent = new library.HttpAgent({ url: this.agent.url, threadId: this.agent.threadId, headers: this.agent.headers, initialMessages: kept });
    await this.run();
  }
  shown() {
    const { messages, pendingInterrupts } = this.agent;
    const outcome = (id) => {
      const result = messages.find((message) => message.toolCallId === id);
      if (!result) return pendingInterrupts.some((each) => each.toolCallId === id) ? "asks" : null;
      return result.metadata?.isError ? "failed" : result.content.startsWith("{") ? JSON.parse(result.content) : result.content;
    };
    return messages.flatMap(({ role, content, toolCalls = [] }) => {
      const parts = role === "tool" || !content ? [] : typeof content === "string" ? [{ text: content }] : content;
      return [
        ...parts.map((part) => (part.source ? ["file", part.source.mimeType] : [role, part.text])),
        ...toolCalls.map((call) => [call.function.name, JSON.parse(call.function.arguments), outcome(call.id)]),
      ];
    });
  }
}

let page, working;
for await (const line of createInterface({ input: process.stdin })) {
  const { action, args, until } = JSON.parse(line);
  if (action === "open") page = new (client === "ag-ui" ? AgUiPage : AiSdkPage)(...args);
  else if (action !== "wait") working = page[action](...args);
  if (until) while (!JSON.stringify(page.shown()).includes(until)) await sleep(5);
  else await Promise.resolve(working).then(() => page.idle());
  console.log(JSON.stringify({ shown: page.shown(), error: page.error ?? null }));
}
