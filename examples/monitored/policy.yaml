# The example follows this file. Paste what the status page offers at its end.
server:
  limits:
    - {name: per-tenant, rate: 20/s, max_wait: 100ms, overrides: {"tenant:initech": {rate: 50/s}}}
    - {name: per-tenant-next, rate: 10/s, shadow: true}
    # With no authentication a caller can invent tenants, so its address is limited too.
    - {name: per-address, rate: 500/s, key: ip}
