# Every field that release 32d75ae added to the policy format. Later releases must read this file unchanged.
server:
  limits:
    - name: per-client
      rate: 2/h
      overrides:
        "ip:10.0.0.0/8": {rate: 4/h}
        "ip:10.1.0.0/16": {rate: 5/h}
    - {name: database, adaptive: true, max_in_flight: 500, max_wait: 50ms}
    - {name: global, rate: 5000/s, key: global, fair: true}
services:
  test.v1.Echo:
    priority: HIGH
    limits:
      - {name: monthly, rate: 100000/month, window: CALENDAR, time_zone: Europe/Berlin}
      - {name: recent, rate: 60/m, window: SLIDING}
      - {name: fleet, max_in_flight: 5, across_replicas: true, tiers: {pro: {max_in_flight: 50}}}
methods:
  test.v1.Echo/Bidi:
    priority: LOW
    limits:
      - {name: responses, rate: 100/s, unit: RESPONSE_MESSAGES}
      - {name: download, rate: 1MiB/s, unit: RESPONSE_BYTES}
  test.v1.Echo/Other:
    priority: NORMAL
    skip: [per-client]
    limits: [{name: logins, rate: 3/10m, key: "metadata:account", ignore_case: true}]
overrides:
  - {limit: per-client, client: "ip:192.0.2.7", rate: 6/h, burst: 7}
  - {limit: fleet, scope: test.v1.Echo, client: "ip:192.0.2.7", max_in_flight: 9}
---
overrides:
  - {limit: per-client, client: "ip:192.0.2.7", rate: 9/h, until: 2027-01-03T09:00:00Z}
