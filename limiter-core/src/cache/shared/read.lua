-- Reads entries, for many requests as store/redis/client/shared_script.rs describes.
--
-- KEYS   the entry; if they matter, also its marker of a recent change and the marker of its whole slot
-- Reply  the entry, the time, and how long the entry stays, in milliseconds. An entry is a kind, the
--        millisecond until which it is fresh, and the value. Or only one of these:
local MISSING, MARKED, TOO_MUCH = 0, 1, 2
-- A call reads no further entry past this many bytes, so that large values cannot make it stall the server.
local MAX_BYTES = 262144
local call, try, type, KEYS, requests = redis.call, redis.pcall, type, KEYS, ARGV[1]

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local reply, index, k, next_key, bytes = {}, 0, 1, 1, 0
for _, keys in ipairs({ string.byte(requests, 1, -1) }) do
  if keys > 0 then k, next_key = next_key, next_key + keys end
  index = index + 1
  local entry = bytes < MAX_BYTES and try('GET', KEYS[k])
  if type(entry) == 'string' and #entry >= 8 then
    reply[index], reply[index + 1], reply[index + 2] = entry, now, call('PTTL', KEYS[k])
    index, bytes = index + 2, bytes + #entry
  elseif bytes >= MAX_BYTES then
    reply[index] = TOO_MUCH
  else
    local is_marked = next_key > k + 1 and (call('PTTL', KEYS[k + 1]) ~= -2 or call('PTTL', KEYS[k + 2]) ~= -2)
    reply[index] = is_marked and MARKED or MISSING
  end
end
return reply
