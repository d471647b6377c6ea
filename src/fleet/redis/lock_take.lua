-- Takes a lock, or a place in its queue. Returns the fencing token, or 0.
-- The hash holds `owner`, `until` and `fence`, and for each waiter when it last asked. Names sort by arrival.
local key, spare, me = KEYS[1], KEYS[2], ARGV[1]
local lease, patience, memory, floor = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

-- Every lock expires, so a key that does not is junk, and would block its writes for ever.
if redis.call('PTTL', key) == -1 then redis.call('DEL', key) end
local now = clock_by_spare(spare)

local fields, lock, is_first = redis.call('HGETALL', key), {}, true
for i = 1, #fields, 2 do
  local name, value = fields[i], fields[i + 1]
  if name == 'owner' or name == 'until' or name == 'fence' then
    lock[name] = value
  elseif tonumber(value) + patience < now then
    redis.call('HDEL', key, name)
  elseif name < me then
    is_first = false
  end
end

local is_free = not lock.owner or tonumber(lock['until']) <= now
if lock.owner ~= me and not (is_free and is_first) then
  redis.call('HSET', key, me, digits(now))
  return 0
end
-- The clock, rounded up and in microseconds, keeps tokens rising where the key has been lost.
local token = math.max((now + 1) * 1000, floor + 1, tonumber(lock.fence or 0) + 1)
redis.call('HDEL', key, me)
redis.call('HSET', key, 'owner', me, 'until', digits(now + lease), 'fence', digits(token))
redis.call('PEXPIRE', key, digits(lease + memory))
return token
