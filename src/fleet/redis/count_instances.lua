-- Registers the calling instance, and returns how many have registered in the last `lately` seconds.
local key, spare, me, lately = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])
local now = math.floor(clock_by_spare(spare) / 1000)
redis.call('ZADD', key, digits(now), me)
redis.call('ZREMRANGEBYSCORE', key, '-inf', digits(now - lately))
redis.call('PEXPIRE', key, digits(lately * 1000))
return redis.call('ZCARD', key)
