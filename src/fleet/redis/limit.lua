-- A token bucket, kept as the time at which it is full again. Returns 0, or the microseconds until it has a token.
local key, cost, period = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local stored = tonumber(redis.call('GET', key)) or 0
local now = clock(key) * 1000
local full = math.max(stored, now)
local wait = math.max(0, full + cost - now - period)
if wait == 0 then full = full + cost end
redis.call('SET', key, digits(full), 'PX', digits((full - now) / 1000 + 1))
return wait
