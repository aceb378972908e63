-- These files are one script. It does a batch of requests in order, each all or
-- none, with the arithmetic of internal/meter. encoder.go writes the arguments,
-- and script.go reads the reply.
--
-- A stored bucket starts with four little-endian doubles: the time in microseconds,
-- the tokens spent then, and its quota as tokens per microsecond and burst.
--
-- Every table and function call here is paid for on Redis's one thread, so
-- buckets are columns, by their index in keys, and the rare cases stand apart.
local call, pack, read, byte = redis.call, struct.pack, struct.unpack, string.byte
local keys, kinds, operations = KEYS, ARGV[1], ARGV[2]
local TAKE, CHECK, CHARGE, REFUND, RESET, PEEK, RAISE = 0, 1, 2, 3, 4, 5, 8
local WITH_NEXT, LAST, ALONE = 0, 1, 2
local HOUR, MAX_DURATION = 3.6e9, 6.3e15 -- 200 years

local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]

-- Only Go knows the calendars, and it has sent their boundaries for a certain time.
local validFrom, validUntil = read('<dd', kinds)
if now < validFrom or now >= validUntil then return {err = string.format('CLOCK %d', now)} end

-- Each entry of buckets is what was stored, and once loaded the bucket's quota.
local buckets
if ARGV[4] then
  -- Keys in the node's other slots cannot be declared. If one is not here after
  -- all, that shows before anything is written.
  keys, buckets = {KEYS[1], unpack(ARGV, 4)}, {unpack(ARGV, 3)}
  local try = redis.pcall
  for key = 1, #keys do
    local value = try('GET', keys[key])
    if value and type(value) == 'table' then
      if not string.find(value.err, 'WRONGTYPE', 1, true) then return {err = 'ELSEWHERE a key is not on this node'} end
      value = false -- permits
    end
    buckets[key] = value
  end
else
  buckets = call('MGET', unpack(keys))
end
-- What was taken before a bucket was reset cannot be refunded, so it keeps that time.
local spents, changed, resets = {}, {}, {}

-- Writes a bucket that expires after ttl microseconds, and returns its value and expiry if it is kept.
local function keep(key, value, ttl, under)
  if under.minTTL and ttl < under.minTTL then ttl = under.minTTL end
  if resets[key] then ttl = math.max(ttl, resets[key] + HOUR - now) end
  if ttl == 0 then
    call('DEL', keys[key])
    return
  end
  local expiry = string.format('%d', (now + (ttl < MAX_DURATION and ttl or MAX_DURATION)) / 1000 + 1)
  call('SET', keys[key], value, 'PXAT', expiry)
  return value, expiry
end

-- Each kind but the token bucket has a function here, by its number in Go, that
-- makes its meter when a batch needs it. A meter has these, of which all but the
-- first take a key, what it has spent and its quota:
--   load    takes a key, its value and a quota; returns what is spent, and under what
--   wait    until that much more can be spent, given that it cannot now
--   refund  also takes the tokens and the quota that the bucket is under; returns what is spent after it
--   commit  follows each operation of a request that is granted
--   save    writes it
local meters = {}
local SLACK = 1e-6
