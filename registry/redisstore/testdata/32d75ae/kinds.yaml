# The policy that kinds.json was written under. Never edit this folder.
methods:
  kinds.Test/Tokens:
    limits:
      - name: tokens
        rate: 10/100d
        tiers: {pro: {rate: 40/100d}}
        overrides: {"ip:10.0.0.0/8": {rate: 20/100d}}
  kinds.Test/Account:
    limits: [{name: account, rate: 10/100d, key: "metadata:account", ignore_case: true}]
  kinds.Test/Calendar:
    limits: [{name: calendar, rate: 10/d, window: CALENDAR, time_zone: Europe/Berlin, tiers: {pro: {rate: 30/month}}}]
  kinds.Test/Sliding:
    limits: [{name: sliding, rate: 10/d, window: SLIDING, tiers: {pro: {rate: 30/7d}}}]
  kinds.Test/Permits:
    limits: [{name: permits, max_in_flight: 3, across_replicas: true, tiers: {pro: {max_in_flight: 5}}}]
  kinds.Test/Responses:
    limits: [{name: responses, rate: 10/100d, unit: RESPONSE_MESSAGES}]
  kinds.Test/Fair:
    limits: [{name: fair, rate: 20/100d, key: global, fair: true}]
  kinds.Test/Budgets:
    limits:
      - {name: token-budget, rate: 100/100d, unit: CUSTOM}
      - {name: calendar-budget, rate: 100/month, unit: CUSTOM, window: CALENDAR, time_zone: America/New_York}
      - {name: sliding-budget, rate: 100/d, unit: CUSTOM, window: SLIDING}
overrides:
  - {limit: tokens, client: "tenant:overridden", rate: 1/100d}
---
overrides:
  - {limit: tokens, client: "tenant:overridden", rate: 25/100d, until: 9999-01-01T00:00:00Z}
