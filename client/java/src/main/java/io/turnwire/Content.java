package io.turnwire;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.SerializationFeature;
import com.fasterxml.jackson.databind.json.JsonMapper;
import com.fasterxml.jackson.datatype.jdk8.Jdk8Module;
import com.fasterxml.jackson.datatype.jsr310.JavaTimeModule;
import com.github.victools.jsonschema.generator.Option;
import com.github.victools.jsonschema.generator.OptionPreset;
import com.github.victools.jsonschema.generator.SchemaGenerator;
import com.github.victools.jsonschema.generator.SchemaGeneratorConfigBuilder;
import com.github.victools.jsonschema.generator.SchemaVersion;
import com.github.victools.jsonschema.module.jackson.JacksonModule;
import com.github.victools.jsonschema.module.jackson.JacksonOption;
import com.google.protobuf.MessageLite;
import com.google.protobuf.Timestamp;
import io.turnwire.v1.Block;
import io.turnwire.v1.ToolOutput;
import java.time.Instant;
import java.util.Locale;
import java.util.Optional;
import java.util.regex.Pattern;

/** Turns Java's values into the protocol's text and JSON, and back. */
final class Content {
  /** A larger frame would end the one stream that all of a client's tools share. */
  private static final int MAX_ANSWER_BYTES = (32 << 20) - 1024;

  private static final int MAX_REMARK_LENGTH = 100_000;
  private static final Pattern LONE_SURROGATE = Pattern.compile("\\p{Cs}");
  private static final ObjectMapper JSON =
      JsonMapper.builder()
          .addModules(new Jdk8Module(), new JavaTimeModule())
          .enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS)
          .disable(SerializationFeature.WRITE_DATES_AS_TIMESTAMPS)
          .build();
  private static final ObjectMapper UNCOERCED_JSON =
      JSON.copy()
          .disable(DeserializationFeature.ACCEPT_FLOAT_AS_INT)
          .enable(DeserializationFeature.FAIL_ON_NULL_FOR_PRIMITIVES);

  private Content() {}

  static Block text(String text) {
    return Block.newBuilder().setText(validUnicode(text)).build();
  }

  /** Bounds a reason or an error's message. */
  static String remark(String text) {
    return validUnicode(text.substring(0, Math.min(text.length(), MAX_REMARK_LENGTH)));
  }

  private static String validUnicode(String text) {
    return LONE_SURROGATE.matcher(text).replaceAll("\uFFFD");
  }

  /** Encodes what a tool may return. */
  static ToolOutput output(Object value) {
    if (value instanceof ToolOutput output) {
      return sendable(output);
    }
    if (value instanceof Throwable) {
      throw new IllegalArgumentException(
          "an exception is not a result; for a call that failed, give a ToolOutput with isError");
    }
    if (value instanceof Deferred) {
      throw new IllegalArgumentException("only a tool can return Deferred");
    }
    var output = ToolOutput.newBuilder();
    if (value != null) {
      output.addContent(text(value instanceof String string ? string : json(value)));
    }
    return sendable(output.build());
  }

  static <T extends MessageLite> T sendable(T message) {
    if (message.getSerializedSize() > MAX_ANSWER_BYTES) {
      throw new IllegalArgumentException(
          "it is " + message.getSerializedSize() + " bytes, and the limit is 32 MiB");
    }
    return message;
  }

  static String json(Object value) {
    try {
      return validUnicode(JSON.writeValueAsString(value));
    } catch (JsonProcessingException e) {
      throw new IllegalArgumentException(e.getOriginalMessage(), e);
    }
  }

  static <T> T arguments(String json, Class<T> type) {
    return parse(json, type, "arguments");
  }

  /** An approver's type may not be the tool's, so 500.99 must not pass for 500, nor null for 0. */
  static <T> T argumentsToApprove(String json, Class<T> type) {
    return parse(UNCOERCED_JSON, json, type, "arguments");
  }

  static <T> T parse(String json, Class<T> type, String what) {
    return parse(JSON, json, type, what);
  }

  private static <T> T parse(ObjectMapper mapper, String json, Class<T> type, String what) {
    try {
      return mapper.readValue(json, type);
    } catch (JsonProcessingException e) {
      throw new IllegalArgumentException("invalid " + what + ": " + e.getOriginalMessage(), e);
    }
  }

  static Timestamp timestamp(Instant time) {
    return Timestamp.newBuilder()
        .setSeconds(time.getEpochSecond())
        .setNanos(time.getNano())
        .build();
  }

  /** Turns STOP_REASON_COMPLETED into "completed", and an unspecified value into "". */
  static String name(Enum<?> value, String prefix) {
    return value.name().replace(prefix, "").replace("UNSPECIFIED", "").toLowerCase(Locale.ROOT);
  }

  static boolean isTextBlob(Block block) {
    return block.getBlob().getMediaType().equals("text/plain")
        && !block.getBlob().hasDocumentName();
  }

  /**
   * False only if a step is empty, or the schema lists its properties and the step is not among
   * them.
   */
  static boolean mayHave(String schemaJson, String dottedPath) {
    JsonNode schema;
    try {
      schema = JSON.readTree(schemaJson);
    } catch (JsonProcessingException e) {
      throw new IllegalArgumentException("invalid schema: " + e.getOriginalMessage(), e);
    }
    for (String step : dottedPath.split("\\.", -1)) {
      JsonNode others = schema.path("additionalProperties");
      boolean listed = schema.has("properties") && !others.isObject() && !others.asBoolean();
      schema = schema.path("properties").path(step);
      if (step.isEmpty() || (listed && schema.isMissingNode())) {
        return false;
      }
    }
    return true;
  }

  static String schema(Class<?> type) {
    var config =
        new SchemaGeneratorConfigBuilder(JSON, SchemaVersion.DRAFT_2020_12, OptionPreset.PLAIN_JSON)
            .with(
                new JacksonModule(
                    JacksonOption.FLATTENED_ENUMS_FROM_JSONVALUE,
                    JacksonOption.FLATTENED_ENUMS_FROM_JSONPROPERTY))
            .with(
                Option.FORBIDDEN_ADDITIONAL_PROPERTIES_BY_DEFAULT,
                Option.MAP_VALUES_AS_ADDITIONAL_PROPERTIES)
            .without(Option.SCHEMA_VERSION_INDICATOR);
    config
        .forFields()
        .withRequiredCheck(field -> !field.getDeclaredType().isInstanceOf(Optional.class));
    config
        .forTypesInGeneral()
        .withPropertySorter((unused, unusedToo) -> 0); // As they are declared.
    var schema = new SchemaGenerator(config.build()).generateSchema(type);
    if (!schema.path("type").asText().equals("object")) {
      throw new IllegalArgumentException(
          "arguments and outputs must be records, not " + type.getName());
    }
    return schema.toString();
  }
}
