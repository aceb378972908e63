# The policy that redis.json was written under. Never edit this folder.
server:
  limits:
    - name: per-client
      rate: 10/100d
      tiers: {pro: {rate: 40/100d}}
      overrides:
        "tenant:acme": {rate: 25/100d}
        "x-api-key:#f52fbd32b2b3b86f": {rate: 15/100d}
    - {name: global, rate: 1000/1000d, key: global}
services:
  test.v1.Annotated:
    limits: [{name: annotated, rate: 8/100d, per_method: true, key: pair}]
methods:
  test.v1.Echo/Other:
    skip: per-client
    use: accounts
  test.v1.Annotated/Skipping:
    skip: [per-client]
    limits: [{name: rows, rate: 100/1000d, unit: CUSTOM, key: "metadata:tenant"}]
shared:
  - {name: accounts, rate: 6/100d, key: "field:account.id"}
