-- Writes an entry, as read.lua reads it, and frees its lock.
-- KEYS  the entry, its lock, its marker of a recent change, and the marker of its whole slot
-- ARGV  the lock's token; the kind; the milliseconds that the entry stays fresh, that it stays at
--       all (0 deletes it) and that a marker stays; the value
--
-- A load passes its token, and writes only if it still holds the lock. A set or an invalidation
-- passes none, and takes the lock away, so that no load begun before it can store afterwards.
local INVALIDATED = '3'
local is_load, stores = ARGV[1] ~= '', ARGV[4] ~= '0'
if is_load and redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
local is_full = not is_load and redis.pcall('SET', KEYS[3], '1', 'PX', ARGV[5]).err
-- A full server never refuses a deletion, nor any write after it in the same script. So an
-- invalidation gets through, and a value does not. It must then add no key of its own.
if ARGV[2] == INVALIDATED or not stores then
  local existed = redis.call('DEL', KEYS[1]) == 1
  stores = stores and (existed or not is_full)
end
if stores then
  local time = redis.call('TIME')
  local header = struct.pack('<BI7', ARGV[2], time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3])
  redis.call('SET', KEYS[1], header .. ARGV[6], 'PX', ARGV[4])
end
if is_full then redis.call('SET', KEYS[4], '1', 'PX', ARGV[5]) end
redis.call('DEL', KEYS[2])
return 1
