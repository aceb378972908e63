-- A token bucket may store two more doubles: usage carried over from a larger
-- burst, and when that expires. After those, when it was reset.
local carryover = {}

-- Refill that a bucket has no room for reduces the carryover.
local function advance(key, spent, rate, from, to)
  local left, owed = spent - (to - from) * rate, carryover[key]
  if owed then
    if left < 0 then owed[1] = owed[1] + left end
    if owed[1] <= 0 or owed[2] <= to then carryover[key] = nil end
  end
  return left > 0 and left or 0
end

-- Returns what a bucket has spent once it is under another quota: the same, up
-- to the new burst, and all debt.
local function move(key, spent, from, to, at)
  if from.rate == to.rate and from.burst == to.burst then return spent end
  local debt, owed = math.max(spent - from.burst, 0), carryover[key]
  local kept = spent - debt + (owed and owed[1] or 0)
  carryover[key] = kept > to.burst and {kept - to.burst, math.max(owed and owed[2] or 0, at + (kept + debt) / from.rate)} or nil
  changed[key] = true
  return math.min(kept, to.burst) + debt
end

-- Returns what a bucket has spent after a refund. If the quota has changed since the take, the carryover goes first.
local function refund(key, spent, tokens, hasQuotaChanged)
  local owed = carryover[key]
  if owed and hasQuotaChanged then
    local fromCarryover = math.min(tokens, owed[1])
    owed[1], tokens, changed[key] = owed[1] - fromCarryover, tokens - fromCarryover, true
    if owed[1] <= 0 then carryover[key] = nil end
  end
  return math.max(spent - tokens, 0)
end

-- Returns how much is left of what a bucket had spent at takenAt. If it is not under quota,
-- its tier has changed at an unknown time.
local function computeNotRefilled(spent, takenAt, rate, quota, under)
  local at = takenAt
  for past = 0, under.rate == quota.rate and under.burst == quota.burst and quota.pasts or -1 do
    local nextRate, since = quota.rate, quota.since
    if past < quota.pasts then
      local pastRate, _, age = read('<ddd', ARGV[3], quota.firstPast + past * 24 + 1)
      nextRate, since = pastRate, now - age
    end
    if since >= takenAt then spent, rate, at = spent - (since - at) * rate, nextRate, since end
  end
  return math.max(spent - math.max(now - at, 0) * math.max(rate, under.rate), 0)
end

-- Returns what a stored bucket has spent by now, and the quota it is under. Each
-- quota that came into force while it was idle applies from then.
local function load(key, value, quota)
  local at, spent, rate, burst = read('<dddd', value)
  if #value >= 48 then
    carryover[key] = {read('<dd', value, 33)}
    if #value >= 56 then resets[key] = read('<d', value, 49) end
  end
  if at > now then at, changed[key] = now, true end -- a clock that went back grants nothing
  if rate == quota.rate and burst == quota.burst and (quota.pasts == 0 or at >= quota.since) then
    return advance(key, spent, rate, at, now), quota
  end
  local under = {rate = rate, burst = burst}
  for past = 0, quota.peek and -1 or quota.pasts do
    local to = quota
    if past < quota.pasts then
      local pastRate, pastBurst, age = read('<ddd', ARGV[3], quota.firstPast + past * 24 + 1)
      to = {rate = pastRate, burst = pastBurst, since = now - age}
    end
    if to.since > at then
      spent, at, under = move(key, advance(key, spent, under.rate, at, to.since), under, to, to.since), to.since, to
    end
  end
  return advance(key, spent, under.rate, at, now), under
end

local function save(key, spent, under)
  local owed, full = carryover[key], spent / under.rate
  local value = pack('<dddd', now, spent, under.rate, under.burst)
  if owed then
    value = value .. pack('<dd', owed[1], owed[2])
    full = math.max(full, math.min(full + owed[1] / under.rate, owed[2] - now))
  end
  local resetTTL = resets[key] and resets[key] + math.max(under.burst / under.rate, HOUR) - now
  if resetTTL and resetTTL > 0 then
    value, full = value .. (owed and '' or pack('<dd', 0, 0)) .. pack('<d', resets[key]), math.max(full, resetTTL)
  end
  return keep(key, value, full, under)
end
