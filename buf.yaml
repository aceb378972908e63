version: v2
modules:
  - path: proto
    lint:
      use: [STANDARD]
      except:
        # People type these values in annotations and policy files: BYTES, not UNIT_BYTES.
        # The enums are nested in Limit, so the short names cannot collide.
        - ENUM_VALUE_PREFIX
        # The zero values are the real defaults (CALLS, LOCAL), not "unspecified".
        - ENUM_ZERO_VALUE_SUFFIX
  # Examples and fixtures use the shortest names that read well.
  - path: examples/proto
    lint:
      use: [BASIC]
  - path: internal/testproto
    lint:
      use: [BASIC]
