/**
 * The Java SDK for Turnwire, a durable LLM agent loop. Begin with {@link
 * io.turnwire.TurnwireClient}.
 *
 * <p>Methods block, and interruption cancels them. The protocol's messages are in {@code
 * io.turnwire.v1}.
 */
package io.turnwire;
