-- KEYS  the lock, and its fencing counter
-- ARGV  the token; the lease and the counter's lifetime, in milliseconds
-- Reply the fencing number, or nil if another holds the lock
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return false end
local fence = tonumber(redis.call('GET', KEYS[2]) or '')
-- The same acquisition may come twice, and must then count once.
if not (holder and fence) then
  -- Starting from the clock keeps the numbers rising even after the counter is lost.
  local time = redis.call('TIME')
  fence = math.max((fence or 0) + 1, time[1] * 1000000 + time[2])
  redis.call('SET', KEYS[2], string.format('%d', fence), 'PX', ARGV[3])
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return fence
