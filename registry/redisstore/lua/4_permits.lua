-- Permits are a sorted set. Each member is a permit ID and its concurrency limit,
-- scored by the millisecond when it expires. A charge adds one, or renews it. For
-- permits, a quota's period is their TTL.
meters[3] = function()
  local permits = {}

  local function member(quota) return string.format('%d:%d', quota.permitID, quota.burst) end

  function permits.load(key, _, quota)
    call('ZREMRANGEBYSCORE', keys[key], '-inf', string.format('%d', math.floor(now / 1000)))
    local latest = quota.peek and call('ZRANGE', keys[key], -1, -1)[1]
    return call('ZCARD', keys[key]), latest and {rate = 0, burst = tonumber(string.match(latest, ':(%d+)')), meter = permits} or quota
  end

  function permits.wait() return 100000 end

  function permits.refund(key, spent, quota) return spent - call('ZREM', keys[key], member(quota)) end

  function permits.commit(key, _, quota, spends)
    if not spends then return end
    local ttl = math.floor(quota.period / 1000)
    local added = call('ZADD', keys[key], string.format('%d', math.floor(now / 1000) + ttl), member(quota))
    call('PEXPIRE', keys[key], string.format('%d', ttl))
    spents[key] = spents[key] + added - 1
  end

  function permits.save() end

  return permits
end
