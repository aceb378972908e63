methods:
  shop.v1.Accounts/Search:
    limits:
      - {name: tokens, rate: 20000/month, unit: CUSTOM, window: CALENDAR, time_zone: America/New_York}
      - {name: requests, rate: 60/m, window: SLIDING}
  shop.v1.Ingest/Upload:
    limits:
      - {name: uploads, max_in_flight: 5, across_replicas: true}
