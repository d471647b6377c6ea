-- Extends the owner's lease, and records the token that it uses. Returns 1, or 0 to anybody else.
local key, spare = KEYS[1], KEYS[2]
local me, lease, memory, token = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
if redis.call('HGET', key, 'owner') ~= me then
  return 0
end
local ends = clock_by_spare(spare) + lease
if ends > tonumber(redis.call('HGET', key, 'until')) then
  redis.call('HSET', key, 'until', digits(ends))
  redis.call('PEXPIRE', key, digits(lease + memory))
end
if tonumber(token) > tonumber(redis.call('HGET', key, 'fence')) then
  redis.call('HSET', key, 'fence', token)
end
return 1
