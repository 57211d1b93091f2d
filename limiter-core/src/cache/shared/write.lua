-- Writes an entry, as read.lua reads it, and frees its lock.
-- KEYS  the entry, its lock, and its marker of a recent change
-- ARGV  the lock's token; the kind; the milliseconds that the entry stays fresh, that it stays at
--       all (0 deletes it) and that the marker stays; the value
--
-- A load passes its token, and writes only if it still holds the lock. A set or an invalidation
-- passes none, and takes the lock away, so that no load begun before it can store afterwards.
local INVALIDATED = '3'
local is_load = ARGV[1] ~= ''
if is_load and redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
-- A full server refuses a script only at its first write, and never refuses a deletion. So an
-- invalidation starts with one, and a value must not.
if ARGV[2] == INVALIDATED or ARGV[4] == '0' then redis.call('DEL', KEYS[1]) end
if ARGV[4] ~= '0' then
  local time = redis.call('TIME')
  local header = struct.pack('<BI7', ARGV[2], time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3])
  redis.call('SET', KEYS[1], header .. ARGV[6], 'PX', ARGV[4])
end
if not is_load then redis.call('SET', KEYS[3], '1', 'PX', ARGV[5]) end
redis.call('DEL', KEYS[2])
return 1
