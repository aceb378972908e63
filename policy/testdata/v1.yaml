# Every field of the first policy format. Later releases must read this file unchanged.
server:
  limits:
    - name: per-client
      rate: 100/s
      burst: 200
      tiers:
        pro: {rate: 1000/s}
        staff: {rate: unlimited}
      overrides:
        "ip:192.0.2.7": {rate: 5000/s, burst: 6000}
    - {name: global, rate: 5000/s, key: global, lease: 100ms, on_store_error: DENY}
services:
  test.v1.Echo:
    cost: 2
    limits:
      - {name: open, max_in_flight: 8, per_method: true, shadow: true}
methods:
  test.v1.Echo/Bidi:
    skip: [per-client]
    limits:
      - {rate: 1MiB/s, unit: BYTES, max_wait: 2s}
  test.v1.Echo/Unary: {use: [writes]}
  test.v1.Echo/Other: {exempt: true}
shared:
  - {name: writes, rate: 2.5/s}
shadow: false
