#!lua flags=allow-oom
-- Gives up a lock, if it is still the caller's, or a place in its queue. The fence stays until the key expires.
local key, me = KEYS[1], ARGV[1]
if redis.call('HGET', key, 'owner') == me then
  redis.call('HDEL', key, 'owner', 'until')
end
return redis.call('HDEL', key, me)
