-- Stores a value, if there is one, and ends the caller's lease. A caller with no token yields to any holder.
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
  -- With nothing to show for their wait, the others all go at once.
  if refused or open_for ~= '0' then redis.call('SET', lease, 'open', 'PX', refused and '500' or open_for) end
end
return refused and stored or 1
