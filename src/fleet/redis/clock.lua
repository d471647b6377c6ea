#!lua flags=allow-oom
-- The start of every script that needs the time. Such a script runs when Redis is full, and is refused by a replica.

-- Redis 7.2.0 to 7.2.4 would pass the number 100000000 to a command as 1e+8.
local function digits(number)
  return string.format('%.0f', number)
end

-- Redis's clock in milliseconds. Some services refuse TIME in a script, so this gives `key` a known expiry and asks
-- how far off that is. The caller must overwrite or delete `key`.
local function clock(key)
  local far_future = 9000000000000
  redis.call('SET', key, '', 'PXAT', digits(far_future))
  return far_future - redis.call('PTTL', key)
end

local function clock_by_spare(key)
  local now = clock(key)
  redis.call('DEL', key)
  return now
end

