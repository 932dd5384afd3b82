/** The HTTP/2 sessions under a connection. */

import { type ClientHttp2Stream, constants } from "node:http2";
import { Http2SessionManager } from "@connectrpc/connect-node";

const ignore = () => {};

/** Connect's manager, made safe against two faults of Node's, and able to tell a port that is not gRPC's. */
export class Sessions extends Http2SessionManager {
  /** Whatever listens there has answered in HTTP/2. */
  answered = false;
  /** It has answered in something else. */
  sawProtocolError = false;

  override async request(...given: Parameters<Http2SessionManager["request"]>): Promise<ClientHttp2Stream> {
    const stream = await super.request(...given);
    // A broken session emits its error only once its socket has closed. If a retry has replaced it by then, the manager
    // no longer listens, and Node would end the process. Each of its streams gets the same error.
    if (stream.session?.listenerCount("error", ignore) === 0) stream.session.on("error", ignore);
    // Node can corrupt its heap if a stream is reset while it reads from the server, as when a token expires. It guards
    // only CANCEL, which must not wait: that is how it fails the streams of a socket that has closed.
    const close = stream.close.bind(stream);
    stream.close = (code, callback) => {
      if (code === constants.NGHTTP2_CANCEL) close(code, callback);
      else setImmediate(close, code, callback);
    };
    stream.once("response", () => {
      this.answered = true;
    });
    stream.once("error", (error: NodeJS.ErrnoException) => {
      this.sawProtocolError ||= error.code === "ERR_HTTP2_ERROR";
    });
    return stream;
  }
}
