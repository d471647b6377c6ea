#!lua flags=allow-oom
-- Returns a value that the caller has not seen, or else tries to take the lease. One script does both, so no value can
-- be stored between the lookup and the grant of the lease.
local value, lease, vary_index = KEYS[1], KEYS[2], KEYS[3]
local seen, follows, token, replaced_holder, life = ARGV[1], ARGV[2] == '1', ARGV[3], ARGV[4], ARGV[5]
local last_byte = ARGV[6]

local id = redis.pcall('GETRANGE', value, '0', '7')
if type(id) == 'string' and id ~= '' and id ~= seen then
  return { 'value', redis.call('GETRANGE', value, '0', last_byte), redis.call('PTTL', value) }
end
local selector = follows and redis.pcall('GET', vary_index)
if type(selector) == 'string' then return { 'vary_index', selector, 0 } end

local holder = redis.pcall('GET', lease)
if holder == 'open' then return { 'open', '', 0 } end
if type(holder) == 'string' and holder ~= replaced_holder and redis.call('PTTL', lease) >= 0 then
  return { 'held', holder, 0 }
end
redis.call('SET', lease, token, 'PX', life)
return { 'won', '', 0 }
