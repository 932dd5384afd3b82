import { checkKeys } from "../arguments.js";
import type * as pb from "../gen/index.js";
import { SessionVerbs } from "./sessions.js";

/** The client's methods for one user's credentials and data. */
export class UserVerbs extends SessionVerbs {
  /** Stores the token that this user's calls to a `per_user` MCP server carry. Nothing reads it back. */
  async setCredential(userKey: string, server: string, token: string): Promise<void> {
    await this.connection.call((call) => this.stubs.user.setCredential({ userKey, server, token }, call));
  }

  /** Deletes the user's token or sign-in for that server, if there is one. */
  async deleteCredential(userKey: string, server: string): Promise<void> {
    await this.connection.call((call) => this.stubs.user.deleteCredential({ userKey, server }, call));
  }

  /** Erases a user's sessions, memories, credentials, activity and usage. A live run of theirs refuses it. */
  async eraseUser(userKey: string, options: { skipRewrite?: boolean } = {}): Promise<pb.EraseUserResponse> {
    checkKeys(options, ["skipRewrite"], "eraseUser");
    return this.connection.wait((call) => this.stubs.user.eraseUser({ ...options, userKey }, call));
  }

  /** What `eraseUser` would erase, one item at a time. If the connection is lost it throws: export again. */
  async *exportUser(userKey: string): AsyncGenerator<pb.ExportUserResponse> {
    for await (const frame of this.connection.streamOnce((call) => this.stubs.user.exportUser({ userKey }, call))) {
      if (frame.item.case) yield frame;
    }
  }
}
