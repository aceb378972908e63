-- A calendar window stores two more doubles: when it ends, and when it was reset, or 0.
meters[1] = function()
  local calendar = {}

  function calendar.load(key, value, quota)
    if not value then return 0, quota end
    local _, spent, rate, burst, ends, reset = read('<dddddd', value)
    resets[key] = reset
    return now < ends and spent or 0, {rate = rate, burst = burst, ends = ends, period = 0, meter = calendar}
  end

  function calendar.wait(_, spent, quota, need)
    local periods = math.ceil((need - math.max(quota.burst - spent, 0)) / quota.burst - SLACK) - 1
    return quota.ends - now + math.max(periods, 0) * quota.period
  end

  -- The take must be in the open window of its own period, and of a shorter one that the bucket has since moved to.
  function calendar.refund(_, spent, quota, tokens, under)
    local period = under.burst / under.rate
    local isInOwn = period > quota.period * 0.99 or quota.takenAt >= under.ends - period - 1
    return quota.isOpen and isInOwn and math.max(spent - tokens, 0) or spent
  end

  function calendar.commit() end

  function calendar.save(key, spent, under)
    local value = pack('<dddddd', now, spent, under.rate, under.burst, under.ends, resets[key] or 0)
    keep(key, value, (spent > 0 or (resets[key] or 0) > now - under.period) and under.ends - now or 0, under)
  end

  return calendar
end

-- A sliding window stores its period and when it was reset, and then the time and
-- tokens of each entry in its log. What a request spends is logged once that is granted.
meters[2] = function()
  local sliding, logs = {}, {}

  local function sum(log)
    local spent = 0
    for i = 2, #log, 2 do spent = spent + log[i] end
    return spent
  end

  local function takeFrom(log, i, tokens)
    tokens = math.min(tokens, log[i + 1])
    log[i + 1] = log[i + 1] - tokens
    if log[i + 1] <= SLACK then
      table.remove(log, i)
      table.remove(log, i)
    end
    return tokens
  end

  function sliding.load(key, value, quota)
    local log = {}
    logs[key] = log
    if not value then return 0, quota end
    local _, _, rate, burst, period, reset = read('<dddddd', value)
    resets[key] = reset
    local horizon = now - ((quota.peek or quota.refund) and period or math.min(period, quota.period))
    for offset = 49, #value, 16 do
      local at, tokens = read('<dd', value, offset)
      if at > now then at, changed[key] = now, true end -- a clock that went back grants nothing
      if at > horizon then log[#log + 1], log[#log + 2] = at, tokens end
    end
    return sum(log), {rate = rate, burst = burst, period = period, meter = sliding}
  end

  function sliding.wait(key, spent, quota, need)
    local periods = math.max(math.ceil(need / quota.burst - SLACK) - 1, 0)
    local log, short = logs[key], spent + need - (periods + 1) * quota.burst
    if short <= SLACK then return periods * quota.period end
    for i = 1, #log, 2 do
      short = short - log[i + 1]
      if short <= SLACK then return log[i] - now + (periods + 1) * quota.period end
    end
    return (periods + 1) * quota.period
  end

  function sliding.refund(key, spent, quota, tokens, under)
    local log = logs[key]
    for i = 1, quota.takenAt + math.min(quota.period, under.period) > now and #log or 0, 2 do
      if log[i] >= quota.takenAt or i == #log - 1 then return math.max(spent - takeFrom(log, i, tokens), 0) end
    end
    return spent
  end

  function sliding.commit(key, spent, quota)
    local log = logs[key]
    local tokens, cell = spent - sum(log), math.ceil(quota.period / 16)
    while tokens < -SLACK and #log > 0 do tokens = tokens + takeFrom(log, 1, -tokens) end
    if tokens <= SLACK then return end
    if #log > 0 and log[#log - 1] >= now - math.fmod(now, cell) then
      log[#log - 1], log[#log] = now, log[#log] + tokens
    else
      log[#log + 1], log[#log + 2] = now, tokens
    end
  end

  function sliding.save(key, spent, under)
    local log, reset = logs[key], resets[key] or 0
    local value = pack('<dddddd' .. string.rep('d', #log), now, spent, under.rate, under.burst, under.period, reset, unpack(log))
    keep(key, value, math.max((log[#log - 1] or reset) + under.period - now, 0), under)
  end

  return sliding
end
