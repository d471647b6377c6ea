#!lua flags=allow-oom
-- Appends the caller's records to the fleet's log, and returns those that it has not seen.
-- It runs when Redis is full, and is refused by a replica.
local head, log = KEYS[1], KEYS[2]
local epoch, seen, window, nonce, retained, batch = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5], ARGV[6]

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local server = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
local state, fields = {}, redis.pcall('HGETALL', head)
for i = 1, #fields, 2 do state[fields[i]] = fields[i + 1] end
local last = tonumber(state.last)

-- A flush, a restart, a failover or a step back in time may have lost records, so each begins a new epoch.
if state.server ~= server or not state.epoch or not last or (state.epoch == epoch and last < seen) then
  redis.call('DEL', head, log)
  redis.call('HSET', head, 'server', server, 'epoch', nonce, 'last', 0)
  state, last = { epoch = nonce }, 0
end
if state.epoch ~= epoch then seen = 0 end

-- Each sync window in use has a field that says until when. A write waits for the largest.
local largest = tonumber(window)
if (tonumber(state[window]) or 0) < now + 10000 then redis.call('HSET', head, window, now + 20000) end
for field, expiry in pairs(state) do
  if tonumber(field) and field ~= window then
    if (tonumber(expiry) or 0) < now then redis.call('HDEL', head, field)
    else largest = math.max(largest, tonumber(field)) end
  end
end

for i = 7, #ARGV do
  last = last + 1
  local add = { 'XADD', log, 'MAXLEN', '~', retained, last, now, ARGV[i] }
  if type(redis.pcall(unpack(add))) == 'table' then
    redis.call('DEL', log)
    redis.call(unpack(add))
  end
end
if #ARGV >= 7 then redis.call('HSET', head, 'last', last) end

local lines = {}
if seen < last then
  for i, line in ipairs(redis.pcall('XRANGE', log, seen + 1, last, 'COUNT', batch)) do
    lines[i] = { tonumber(string.match(line[1], '%d+')), math.max(0, now - (tonumber(line[2][1]) or now)), line[2][2] }
  end
end
return { state.epoch, last, largest, lines }
