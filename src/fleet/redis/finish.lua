-- Stores a value, if one is given, and ends the caller's lease. Without a token it stores only if nobody holds one.
local value, lease = KEYS[1], KEYS[2]
local token, bytes, life, open_for = ARGV[1], ARGV[2], ARGV[3], ARGV[4]

local holder = redis.pcall('GET', lease)
if token == '' then
  if holder and holder ~= 'open' then return 0 end
elseif holder ~= token then
  return 0
end

-- This must be the first write: a full Redis refuses only that one.
local stored = bytes ~= '' and redis.pcall('SET', value, bytes, 'PX', life)
local refused = stored and stored.err
if refused then redis.call('DEL', value) end
if token ~= '' then
  redis.call('DEL', lease)
  -- No value was stored, so mark the lease open: all waiting instances then fetch for themselves.
  if refused or open_for ~= '0' then redis.call('SET', lease, 'open', 'PX', refused and '500' or open_for) end
end
return refused and stored or 1
