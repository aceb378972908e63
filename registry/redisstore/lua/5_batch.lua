-- Adds to a quota what a kind other than the token bucket needs.
local function complete(quota, kind)
  if type(meters[kind]) == 'function' then meters[kind] = meters[kind]() end
  local period, takenAtOrPermitID, previous, start, ends, next = read('<dddddd', ARGV[3], quota.firstPast + 1)
  if now < start then start, ends = previous, start elseif now >= ends then start, ends = ends, next end
  quota.meter, quota.period = meters[kind], period
  if kind == 3 then quota.permitID = takenAtOrPermitID else quota.takenAt = takenAtOrPermitID end
  if kind == 1 then quota.ends, quota.isOpen = ends, start <= quota.takenAt and quota.takenAt < ends end
  return quota.meter
end

-- The reply is each operation's balance. Then come the index, wait, leased tokens (-1
-- if refused) and a window's time until it is full, for each operation that has any of
-- those. A peek at a stored bucket has its rate and burst there. The last is the time.
local count = #operations / 5
local reply, replied = {byte(operations, 1, count)}, count -- only for its size
local undo, undone, granted, commits = {}, 0, true, nil
local kindNumber, quota, meter, rate, burst, age, need, cost, maxWait, extra, minTTL, firstPast, pasts, shadow, op, kind
-- Most buckets are full, and so not stored. Operations of one kind on those end alike.
local freshValue, freshExpiry, freshBalance

for index = 1, count do
  local key, keyHigh, number, numberHigh, role = byte(operations, index * 5 - 4, index * 5)
  key, number = key + keyHigh * 256, number + numberHigh * 256
  if number ~= kindNumber then
    rate, burst, age, need, cost, maxWait, extra, minTTL, firstPast, pasts, shadow, op, kind = read('<dddddddddBBBB', kinds, number * 76 + 17)
    quota = {rate = rate, burst = burst, since = now - age, minTTL = minTTL, firstPast = firstPast, pasts = pasts, peek = op == PEEK, refund = op == REFUND}
    kindNumber, freshValue, meter = number, nil, kind > 0 and complete(quota, kind)
  end

  local stored = buckets[key]
  if freshValue and role == ALONE and not stored then
    call('SET', keys[key], freshValue, 'PXAT', freshExpiry)
    reply[index] = freshBalance
  else
    local spent, under = spents[key], stored
    if spent then -- it is loaded
    elseif meter then
      spent, under = meter.load(key, stored, quota)
    elseif stored and #stored >= 32 then
      spent, under = load(key, stored, quota)
    else
      spent, under = 0, quota
    end
    if op == REFUND then -- it changes no bucket's quota
      under.minTTL = minTTL
    elseif op ~= PEEK and under ~= quota then
      if under.rate ~= rate or under.burst ~= burst then
        if meter then changed[key] = true else spent = move(key, spent, under, quota, now) end
      elseif meter and spent > 0 and under.ends ~= quota.ends then
        changed[key] = true
      end
      under = quota
    end

    local before, wait, leased, fullIn = spent, 0, 0, 0
    if op <= CHECK then
      local short = spent + need - burst
      if meter then
        if short > SLACK then wait = math.min(meter.wait(key, spent, quota, need), MAX_DURATION) end
      elseif short > 0 and short > math.min(rate, 1) / 1000 then
        wait = math.min(math.ceil(short / rate), MAX_DURATION)
      end
    end
    if wait > maxWait then
      leased, granted = -1, granted and shadow == 1
    elseif op == TAKE or op == CHARGE then
      if granted and extra > 0 then leased = math.max(math.min(extra, math.floor(burst - spent - cost)), 0) end
      if granted then spent = spent + cost + leased end
    elseif op == REFUND then
      local takenAt, rateAtTake, spentAfterTake = need, maxWait, extra -- a refund has no other use for them
      if takenAt ~= 0 and takenAt < (resets[key] or 0) then -- the reset has voided it
      elseif meter then
        spent = meter.refund(key, spent, quota, cost, under)
      elseif takenAt == 0 then
        spent = refund(key, spent, cost, true)
      else -- tokens that have refilled since may have been spent again
        local notRefilled = computeNotRefilled(spentAfterTake, takenAt, rateAtTake, quota, under)
        local burstAtTake = read('<d', ARGV[3], firstPast + pasts * 24 + 1)
        spent = refund(key, spent, math.min(cost, notRefilled), rateAtTake ~= under.rate or burstAtTake ~= under.burst)
      end
    elseif op == RESET then
      spent, carryover[key], changed[key], resets[key] = 0, nil, true, now
    elseif op == RAISE and cost > spent and quota.isOpen ~= false then
      spent = cost
    elseif op == PEEK and (stored or under ~= quota) then
      wait, leased = under.rate, under.burst
    end
    reply[index] = (op == REFUND and burst or under.burst) - spent
    if meter then
      if spent > 0 and under.rate > 0 then fullIn = meter.wait(key, spent, under, under.burst) end
      commits, role = commits or {}, math.min(role, LAST)
      commits[#commits + 1] = {key, under, spent > before}
    end
    if wait > 0 or leased > 0 or fullIn > 0 then
      reply[replied + 1], reply[replied + 2], reply[replied + 3], reply[replied + 4], replied = index, wait, leased, fullIn, replied + 4
    end

    if role == ALONE then
      if spent ~= before or changed[key] then
        local value, expiry = save(key, spent, under)
        if not stored and wait == 0 and leased == 0 then freshValue, freshExpiry, freshBalance = value, expiry, reply[index] end
        changed[key] = nil
      end
    else
      undo[undone + 1], undo[undone + 2], undo[undone + 3], undo[undone + 4] = key, before, changed[key] or false, index
      undone = undone + 4
      spents[key], buckets[key], changed[key] = spent, under, changed[key] or spent ~= before
    end
    if role ~= WITH_NEXT then
      if not granted then
        for i = undone, 4, -4 do spents[undo[i - 3]], changed[undo[i - 3]] = undo[i - 2], undo[i - 1] end
        for i = 4, undone, 4 do reply[undo[i]] = buckets[undo[i - 3]].burst - spents[undo[i - 3]] end
      elseif commits then
        for _, c in ipairs(commits) do c[2].meter.commit(c[1], spents[c[1]], c[2], c[3]) end
      end
      undone, granted, commits = 0, true, nil
    end
  end
end

-- Scripts have no rollback, so a bucket is not written while its request is undecided.
for key, isChanged in pairs(changed) do
  local under = buckets[key]
  if isChanged then (under.meter and under.meter.save or save)(key, spents[key], under) end
end
reply[replied + 1] = now
return pack('<' .. string.rep('d', replied + 1), unpack(reply, 1, replied + 1))
