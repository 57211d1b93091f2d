-- Counts the replicas that enforce each limit.
--
-- KEYS     for each limit, a sorted set of replicas, scored by the second in which they last called
-- ARGV[1]  this replica
-- Reply    the size of each set
local SILENT_SECONDS = 5
local now = tonumber(redis.call('TIME')[1])
local sizes = {}
for index, key in ipairs(KEYS) do
  -- Also before the write, so that an ACL which forbids it leaves no key behind.
  redis.call('EXPIRE', key, SILENT_SECONDS + 1)
  redis.call('ZADD', key, string.format('%d', now), ARGV[1])
  redis.call('EXPIRE', key, SILENT_SECONDS + 1)
  redis.call('ZREMRANGEBYSCORE', key, '-inf', string.format('(%d', now - SILENT_SECONDS))
  -- Left from before the clock stepped back.
  redis.call('ZREMRANGEBYSCORE', key, string.format('(%d', now), '+inf')
  sizes[index] = redis.call('ZCARD', key)
end
return sizes
