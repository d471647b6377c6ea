-- The lease of the instance that reads the database, with its heartbeat.
-- Returns the holder, its heartbeat, and the heartbeat's age in milliseconds.
local key = KEYS[1]
local me, request, lease, heartbeat = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]

-- Every lease expires, so a key that does not is junk, and would keep out every reader.
if redis.call('PTTL', key) == -1 then redis.call('DEL', key) end
local holder = redis.call('HGET', key, 'holder')
if request == 'release' and holder == me then
  redis.call('DEL', key)
elseif request == 'hold' and (holder == me or not holder) then
  redis.call('HSET', key, 'holder', me, 'heartbeat', heartbeat)
  redis.call('PEXPIRE', key, lease)
end
local state = redis.call('HMGET', key, 'holder', 'heartbeat')
return { state[1] or '', state[2] or '', math.max(0, lease - redis.call('PTTL', key)) }
