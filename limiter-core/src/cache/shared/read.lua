-- Reads the entry KEYS[1]: a kind, the millisecond until which it is fresh, then the value.
-- Reply: the kind, the milliseconds that it stays fresh and stays at all, and the value. An entry
-- that is gone reads as invalidated while KEYS[2] or KEYS[3] marks a recent change, and otherwise
-- as nil.
local INVALIDATED = 3
local entry = redis.pcall('GET', KEYS[1])
if type(entry) ~= 'string' or #entry < 8 then
  local is_marked = redis.call('PTTL', KEYS[2]) ~= -2 or redis.call('PTTL', KEYS[3]) ~= -2
  return is_marked and { INVALIDATED, 0, 0, '' }
end
local kind, fresh_until = struct.unpack('<BI7', entry)
local time = redis.call('TIME')
local fresh = math.max(fresh_until - time[1] * 1000 - math.floor(time[2] / 1000), 0)
return { kind, fresh, math.max(redis.call('PTTL', KEYS[1]), 0), string.sub(entry, 9) }
