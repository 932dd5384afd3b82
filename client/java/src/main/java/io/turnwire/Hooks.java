package io.turnwire;

import io.turnwire.v1.Call;
import io.turnwire.v1.HookCall;
import io.turnwire.v1.HookKind;
import io.turnwire.v1.HookReply;
import io.turnwire.v1.NeedsApproval;
import java.util.Objects;
import java.util.Optional;

/** Runs hooks, previews and reconciliations. Whatever they do becomes a reply. */
final class Hooks {
  private Hooks() {}

  static HookReply answer(Toolset toolset, HookCall hook) {
    var reply = HookReply.newBuilder();
    try {
      reply.mergeFrom(Content.sendable(ask(toolset, hook).build()));
    } catch (Throwable failure) {
      String cause = Execution.explain(failure, hook.getCall());
      if (hook.getKind() != HookKind.HOOK_KIND_RECONCILE) {
        reply.setBlock("the hook failed: " + cause);
      }
    }
    return reply.setHookId(hook.getHookId()).build();
  }

  private static HookReply.Builder ask(Toolset toolset, HookCall hook) throws Exception {
    if (toolset == null) {
      throw new IllegalStateException("this host has no toolset " + hook.getToolset());
    }
    Call call = hook.getCall();
    var context = new ToolContext(call, text -> {});
    Optional<Tool<?>> tool =
        toolset
            .find(call.getToolName())
            .filter(found -> call.getToolset().equals(hook.getToolset()));
    var reply = HookReply.newBuilder();
    return switch (hook.getKind()) {
      case HOOK_KIND_BEFORE_TOOL ->
          before(
              toolset.before == null ? new Verdict.Pass() : toolset.before.before(context),
              tool,
              call);
      case HOOK_KIND_AFTER_TOOL -> after(toolset.after.after(context, hook.getOutput()));
      case HOOK_KIND_PREVIEW ->
          reply.setPreview(Content.remark(tool.orElseThrow().preview(context)));
      case HOOK_KIND_RECONCILE ->
          tool.orElseThrow()
              .reconcile(context)
              .filter(found -> !(found instanceof Deferred))
              .map(found -> reply.setOutput(Content.output(found)))
              .orElse(reply);
      default -> throw new IllegalStateException("this host does not know that kind of hook");
    };
  }

  /**
   * Takes the toolset's verdict, and then asks the tool's own condition about the arguments that it
   * left.
   */
  private static HookReply.Builder before(Verdict verdict, Optional<Tool<?>> tool, Call call) {
    Objects.requireNonNull(verdict, "the before-hook returned no verdict");
    var reply = HookReply.newBuilder();
    if (verdict instanceof Verdict.Deny deny) {
      return reply.setBlock(Content.remark(deny.reason()));
    }
    if (verdict instanceof Verdict.NeedsApproval ask) {
      return needsApproval(
          ask.reason(), ask.arguments() == null ? "" : Content.json(ask.arguments()));
    }
    if (verdict instanceof Verdict.Replace replace) {
      reply.setArgumentsJson(Content.json(replace.value()));
    }
    String arguments =
        reply.hasArgumentsJson() ? reply.getArgumentsJson() : call.getArgumentsJson();
    if (tool.isPresent() && tool.get().needsApproval(arguments)) {
      return needsApproval(
          call.getToolName() + " needs approval for these arguments", reply.getArgumentsJson());
    }
    return reply;
  }

  private static HookReply.Builder needsApproval(String reason, String argumentsJson) {
    return HookReply.newBuilder()
        .setNeedsApproval(
            NeedsApproval.newBuilder()
                .setReason(Content.remark(reason))
                .setArgumentsJson(argumentsJson));
  }

  private static HookReply.Builder after(Verdict verdict) {
    if (verdict instanceof Verdict.Pass) {
      return HookReply.newBuilder();
    }
    if (verdict instanceof Verdict.Deny deny) {
      return HookReply.newBuilder().setBlock(Content.remark(deny.reason()));
    }
    if (verdict instanceof Verdict.Replace replace) {
      return HookReply.newBuilder().setOutput(Content.output(replace.value()));
    }
    throw new IllegalArgumentException("an after-hook cannot return " + verdict);
  }
}
