#!/bin/sh
# Generates gen/turnwirev1. Each M option moves one proto file into this module.
set -eu
module=example.com/refund
options="module=$module"
for file in ../../proto/turnwire/v1/*.proto; do
  options="$options,M${file#../../proto/}=$module/gen/turnwirev1"
done
protoc -I ../../proto --go_out="$options:." --go-grpc_out="$options:." ../../proto/turnwire/v1/*.proto
