-- Writes an entry, as read.lua reads it, and frees its lock.
-- KEYS  the entry, and its lock
-- ARGV  the lock's token, the kind, the milliseconds that it stays fresh and stays at all, the value
--
-- A load passes its token, and writes only if it still holds the lock. A set or an invalidation
-- passes none, and takes the lock away, so that no load begun before it can store afterwards.
if ARGV[1] ~= '' and redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
local time = redis.call('TIME')
local header = struct.pack('<BI7', ARGV[2], time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3])
-- The deletions go first: they free memory, and so let an invalidation through on a full server.
if ARGV[1] == '' then redis.call('DEL', KEYS[1], KEYS[2]) end
redis.call('SET', KEYS[1], header .. ARGV[5], 'PX', ARGV[4])
redis.call('DEL', KEYS[2])
return 1
