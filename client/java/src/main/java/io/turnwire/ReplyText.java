package io.turnwire;

import io.turnwire.v1.Block;
import io.turnwire.v1.Event;
import io.turnwire.v1.Message;
import io.turnwire.v1.Role;
import java.util.Iterator;

/** Turns a run's events into the text of its replies, whole and once. */
final class ReplyText implements Iterable<String> {
  private static final String BLANK_LINE = "\n\n";

  /** Gives a block's text, which may have to be fetched. */
  interface Reader {
    String textOf(Block block) throws InterruptedException;
  }

  private final Iterator<Event> events;
  private final Reader reader;

  /** What has been given of this step's reply. */
  private final StringBuilder given = new StringBuilder();

  /** How much of that the current model call has said. */
  private int position;

  private int modelCall;
  private boolean hasGivenAny;
  private Event unhandled; // Kept, so that a failure to fetch its text loses none.
  private String next = "";

  ReplyText(Iterator<Event> events, Reader reader) {
    this.events = events;
    this.reader = reader;
  }

  @Override
  public Iterator<String> iterator() {
    return new Pull<>(this::peek, text -> next = "");
  }

  private String peek() throws InterruptedException {
    while (next.isEmpty()) {
      if (unhandled == null) {
        if (!events.hasNext()) {
          return null;
        }
        unhandled = events.next();
      }
      next = newText(unhandled);
      unhandled = null;
    }
    return next;
  }

  private String newText(Event event) throws InterruptedException {
    if (event.hasTextDelta()) {
      if (event.getTextDelta().getModelCall() != modelCall) {
        modelCall = event.getTextDelta().getModelCall();
        position = 0;
      }
      return advance(event.getTextDelta().getText());
    }
    if (event.hasPreviewDiscarded() && event.getPreviewDiscarded().getModelCall() == modelCall) {
      position = 0;
    }
    return event.getMessageAdded().getRole() == Role.ROLE_ASSISTANT
        ? finish(event.getMessageAdded())
        : "";
  }

  private String finish(Message reply) throws InterruptedException {
    var whole = new StringBuilder();
    for (Block block : reply.getContentList()) {
      whole.append(reader.textOf(block));
    }
    position = 0;
    String rest = advance(whole.toString());
    given.setLength(0);
    position = 0;
    return rest;
  }

  /** Takes more of the current reply, and returns what is to be given for it. */
  private String advance(String text) {
    int overlap = Math.min(text.length(), given.length() - position);
    String fresh;
    if (text.startsWith(given.substring(position, position + overlap))) {
      fresh = text.substring(overlap);
      boolean beginsReply = given.isEmpty() && !fresh.isEmpty();
      given.append(fresh);
      if (beginsReply && hasGivenAny) {
        fresh = BLANK_LINE + fresh;
      }
    } else {
      given.setLength(position);
      fresh = BLANK_LINE + given.append(text);
    }
    position += text.length();
    hasGivenAny |= !fresh.isEmpty();
    return fresh;
  }
}
