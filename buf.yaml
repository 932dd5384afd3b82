version: v2
modules:
  - path: proto
    lint:
      use: [STANDARD, COMMENTS]
    breaking:
      use: [FILE]
  # The stored format: private, and held to the same promise.
  - path: server/proto
    lint:
      use: [BASIC]
    breaking:
      use: [WIRE]
