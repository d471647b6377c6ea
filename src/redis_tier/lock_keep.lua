#!lua flags=allow-oom
-- Extends the owner's lease, and records the token that it uses. Returns 1, or 0 to anybody else.
local key, me, lease, memory, token = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
if redis.call('HGET', key, 'owner') ~= me then
  return 0
end
local time = redis.call('TIME')
local ends = time[1] * 1000 + math.floor(time[2] / 1000) + lease
if ends > tonumber(redis.call('HGET', key, 'until')) then
  redis.call('HSET', key, 'until', string.format('%.0f', ends))
  redis.call('PEXPIRE', key, string.format('%.0f', lease + memory))
end
if tonumber(token) > tonumber(redis.call('HGET', key, 'fence')) then
  redis.call('HSET', key, 'fence', token)
end
return 1
