package turnwire

import (
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"

	pb "turnwire.io/turnwire/gen/turnwirev1"
)

const maxKeyPaths = 8

func schemaOf(t reflect.Type) (string, error) {
	exact := map[reflect.Type]*jsonschema.Schema{
		reflect.TypeFor[json.Number](): {Types: []string{"number", "string"}},
	}
	describeTexts(t, exact, map[reflect.Type]bool{})
	schema, err := jsonschema.ForType(t, &jsonschema.ForOptions{TypeSchemas: exact})
	if err != nil {
		return "", err
	}
	if schema.Type != "object" {
		return "", fmt.Errorf("its schema needs a struct or a map, not %s", t)
	}
	encoded, err := json.Marshal(schema)
	return string(encoded), err
}

// describeTexts makes a string of each struct that is read from text, as a library's decimal is. It
// would otherwise be an object with no fields.
func describeTexts(t reflect.Type, schemas map[reflect.Type]*jsonschema.Schema, seen map[reflect.Type]bool) {
	if seen[t] {
		return
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		describeTexts(t.Elem(), schemas, seen)
	case reflect.Struct:
		opaque := true
		for field := range t.Fields() {
			if field.IsExported() || field.Anonymous {
				opaque = false
				describeTexts(field.Type, schemas, seen)
			}
		}
		if opaque && reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()) {
			schemas[t] = &jsonschema.Schema{Type: "string"}
		}
	}
}

func checkKey(definition *pb.ToolDefinition) error {
	switch within := definition.OnceWithinSeconds; {
	case within != nil && len(definition.OncePer) == 0:
		return errors.New("OnceWithin needs OncePer")
	case within != nil && *within <= 0:
		return errors.New("OnceWithin must not be negative")
	case len(definition.OncePer) > maxKeyPaths:
		return fmt.Errorf("OncePer names more than %d arguments", maxKeyPaths)
	}
	var schema map[string]any
	_ = json.Unmarshal([]byte(definition.InputSchemaJson), &schema) // The server judges a schema of the user's own.
	for _, path := range definition.OncePer {
		if !mayHave(schema, strings.Split(path, ".")) {
			return fmt.Errorf("OncePer has %q, which is not the JSON name of one of its arguments", path)
		}
	}
	return nil
}

// mayHave is false only if a step is empty, or the schema lists its properties and the step is not
// among them.
func mayHave(schema map[string]any, path []string) bool {
	for _, step := range path {
		properties, listed := schema["properties"].(map[string]any)
		inner, found := properties[step]
		others := schema["additionalProperties"]
		if step == "" || (listed && !found && (others == nil || others == false)) {
			return false
		}
		schema, _ = inner.(map[string]any)
	}
	return true
}
