# Edit this file while the server runs: it is applied in about a second.
server:
  limits:
    - name: plan
      rate: 10/s
      burst: 20
      tiers:
        pro: {rate: 1000/s}
      overrides:
        "tenant:initech": {rate: 50/s}
    # Try a tighter limit before enforcing it.
    - {name: plan-next, rate: 5/s, burst: 10, shadow: true}
    - {name: global, rate: 5000/s, key: global}

services:
  # This replaces the service's annotation, which would hold "pro" to 100/s.
  shop.v1.Accounts:
    limits: [{rate: unlimited}]
  # grpcurl asks for this before each call.
  grpc.reflection.v1.ServerReflection: {exempt: true}

methods:
  # The annotation's 5/m for each address stays, and these add to it.
  shop.v1.Accounts/Login:
    limits:
      - {name: failed-logins, rate: 3/10m, unit: CUSTOM, key: "field:account", ignore_case: true}
      - {name: login-network, rate: 50/m, key: network}
