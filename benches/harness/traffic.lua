-- wrk's side of traffic.py. Ends after a count of answers, which it tallies, or after a timed window.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } moment; int clock_gettime(int, moment *);")

local MONOTONIC, KEY, FIRST_KEY = 1, "############", 1e11
local moment = ffi.new("moment")
local plan, templates, tally = nil, {}, {}
local sent, answered = -2, 0 -- wrk asks for one request that it never sends
local window, finished

local function read(clock)
  assert(ffi.C.clock_gettime(clock, moment) == 0, "the server has gone")
  return tonumber(moment.s) + tonumber(moment.ns) / 1e9
end

local function server_cpu()
  local sum = 0
  for _, clock in ipairs(plan.clocks) do sum = sum + read(clock) end
  return sum
end

local function finish(result)
  if finished then return end
  finished = true
  io.write("result ", result, "\n")
  io.flush()
  wrk.thread:stop()
end

local function count_answer(status, headers)
  local kind = status .. " " .. (headers["cache-status"] or headers["Cache-Status"] or ""):gsub("; ttl=%-?%d+", "")
  tally[kind] = (tally[kind] or 0) + 1
  answered = answered + 1
  if answered == plan.count then
    local kinds = {}
    for name, count in pairs(tally) do kinds[#kinds + 1] = count .. " " .. name end
    finish(table.concat(kinds, "\t"))
  end
end

-- The window opens once the connections are up, so that their cost is left out.
local function watch_window()
  local now = read(MONOTONIC)
  plan.opens = plan.opens or now + plan.lead
  if not window and now >= plan.opens then
    window = { at = now, sent = sent, cpu = server_cpu() }
  elseif window and now >= window.at + plan.seconds then
    finish(string.format("%d %d %.9f %.9f", sent, sent - window.sent, now - window.at, server_cpu() - window.cpu))
  end
end

function init(arguments)
  plan = loadstring("return " .. arguments[1])()
  for text in io.open(arguments[2], "rb"):read("*a"):gmatch("%Z+") do
    local pieces = {}
    for piece in (text .. KEY):gmatch("(.-)" .. KEY) do pieces[#pieces + 1] = piece end
    templates[#templates + 1] = pieces
  end
  math.randomseed(plan.seed)
  if plan.count then response = count_answer end
end

function request()
  sent = sent + 1
  if plan.seconds and sent >= 0 then watch_window() end
  local turn = plan.in_order and sent or math.random(#templates * plan.keys) - 1
  local key = plan.first + math.floor(turn / #templates) % plan.keys
  return table.concat(templates[turn % #templates + 1], string.format("%d", FIRST_KEY + key))
end
