#!lua flags=allow-oom
-- A token bucket, kept as the time at which it is full again. Returns 0, or the microseconds until it has a token.
local key, cost, period = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local full = math.max(tonumber(redis.call('GET', key) or 0), now) + cost
if full > now + period then
  return full - now - period
end
redis.call('SET', key, string.format('%.0f', full), 'PX', string.format('%.0f', (full - now) / 1000 + 1))
return 0
