#!lua flags=allow-oom
-- Signs an instance in, and returns how many have done so lately.
local key, me, lately = KEYS[1], ARGV[1], tonumber(ARGV[2])
local now = tonumber(redis.call('TIME')[1])
redis.call('ZADD', key, now, me)
redis.call('ZREMRANGEBYSCORE', key, '-inf', now - lately)
redis.call('PEXPIRE', key, lately * 1000)
return redis.call('ZCARD', key)
