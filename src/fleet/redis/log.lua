-- Appends the caller's records to the fleet's log, and returns those that it has not seen.
-- Returns nil, and does nothing, if the head names another witness than the caller expects. log.rs explains witnesses.
local head, log, clock_key = KEYS[1], KEYS[2], KEYS[3]
local witness_field, witness, new_witness, run_id = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local epoch, seen, seen_stamp, new_epoch = ARGV[5], tonumber(ARGV[6]), ARGV[7], ARGV[8]
local window, announces, retained, batch = ARGV[9], ARGV[10] == '1', ARGV[11], ARGV[12]
local FIRST_RECORD = 13
local WINDOW_LIFE = 20000

local state, fields = {}, redis.pcall('HGETALL', head)
if fields.err then redis.call('DEL', head) end
for i = 1, #fields, 2 do state[fields[i]] = fields[i + 1] end
local last = tonumber(string.match(state.last or '', '^%d+$'))
if (state[witness_field] or witness) ~= witness then return false end

local function head_is_whole()
  return state[witness_field] and string.match(state.epoch or '', '^%d+$') and last and last < 2 ^ 53
end

-- A witness is replaced because this server does not know it. Only the run id can show that it is the same server.
local function server_changed()
  local known = state.run_id or ''
  if run_id ~= '' and known ~= '' then return run_id ~= known end
  return new_witness ~= ''
end

-- The log is shorter than the caller knows it to be, or has grown back with other records.
local function log_went_back()
  if state.epoch ~= epoch then return false end
  if last < seen then return true end
  local line = seen_stamp ~= '' and redis.pcall('XRANGE', log, digits(seen), digits(seen))[1]
  return line and line[2][1] ~= seen_stamp
end

-- Records may have been lost, so a new epoch begins. The head's other fields stay: another release may own them.
if not head_is_whole() or server_changed() or log_went_back() then
  redis.call('HSET', head, 'epoch', new_epoch, 'last', '0', 'run_id', run_id, witness_field, witness)
  redis.call('DEL', log)
  -- An empty stream, since a Cluster that is moving the slot refuses a script that finds only some of its keys.
  redis.pcall('XADD', log, 'MAXLEN', '0', '0-1', '', '')
  state.epoch, last = new_epoch, 0
elseif run_id ~= '' and run_id ~= state.run_id then
  redis.call('HSET', head, 'run_id', run_id)
end
if new_witness ~= '' then redis.call('HSET', head, witness_field, new_witness) end
if state.epoch ~= epoch then seen = 0 end

-- The count rises first. If a record then cannot be added, readers find a hole, and take it for a change to anything.
local sequence = last
if #ARGV >= FIRST_RECORD then
  last = last + #ARGV - FIRST_RECORD + 1
  redis.call('HSET', head, 'last', digits(last))
end

-- Most polls find nothing new. They need no clock, and write nothing.
announces = announces or not state[window]
local now
if announces or seen < last then
  now = clock(clock_key)
  -- It stays, for the same reason as the empty stream.
  redis.call('SET', clock_key, '')
end

for i = FIRST_RECORD, #ARGV do
  sequence = sequence + 1
  local add = { 'XADD', log, 'MAXLEN', '~', retained, digits(sequence), digits(now), ARGV[i] }
  if type(redis.pcall(unpack(add))) == 'table' then
    redis.call('DEL', log)
    redis.pcall(unpack(add))
  end
end

-- Each sync window in use has a field that says until when. A write waits for the largest.
local largest = tonumber(window)
if announces then redis.call('HSET', head, window, digits(now + WINDOW_LIFE)) end
for field, expiry in pairs(state) do
  if tonumber(field) and field ~= window then
    if now and (tonumber(expiry) or 0) < now then
      redis.call('HDEL', head, field)
    else
      largest = math.max(largest, tonumber(field))
    end
  end
end

local lines = {}
if seen < last then
  for i, line in ipairs(redis.pcall('XRANGE', log, digits(seen + 1), digits(last), 'COUNT', batch)) do
    local stamp, record = line[2][1], line[2][2]
    lines[i] = { tonumber(string.match(line[1], '%d+')), stamp, math.max(0, now - (tonumber(stamp) or now)), record }
  end
end
return { state.epoch, last, largest, lines }
