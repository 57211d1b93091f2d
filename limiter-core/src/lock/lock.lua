-- Acquires, renews and releases locks, for many requests as store/redis/client/shared_script.rs describes.
--
-- KEYS   the lock; to acquire it, also its fencing counter
-- ARGV   a REQUEST struct: the token, then the lease and the counter's lifetime in milliseconds. Without a
--        lifetime it sets the lease of a lock that the token holds, and a lease of 0 releases that.
-- Reply  the fencing number, or 1 for a lease that was set; 0 if the token does not hold the lock
local REQUEST = '<Bc32I4I4'
local call, KEYS, requests = redis.call, KEYS, ARGV[1]

-- By key, as several requests may have the same one.
local stored = {}
for k, value in ipairs(call('MGET', unpack(KEYS))) do stored[KEYS[k]] = value end

local time = call('TIME')
local now = time[1] * 1000000 + time[2]

-- Turning a number into text is slow in Lua, so each is formatted once.
local formatted = {}
local function digits(number)
  formatted[number] = formatted[number] or string.format('%d', number)
  return formatted[number]
end

local function acquire(lock, counter, token, lease, lifetime)
  local holder = stored[lock]
  if holder and holder ~= token then return 0 end
  local fence = tonumber(stored[counter] or '')
  -- The same acquisition may come twice, and must then count once.
  if not (holder and fence) then
    -- Starting from the clock keeps the numbers rising even after the counter is lost.
    fence = math.max((fence or 0) + 1, now)
    stored[counter] = digits(fence)
    call('SET', counter, stored[counter], 'PX', digits(lifetime))
  end
  stored[lock] = token
  call('SET', lock, token, 'PX', digits(lease))
  return fence
end

local function set_lease(lock, token, lease)
  if stored[lock] ~= token then return 0 end
  if lease == 0 then stored[lock] = false end
  return call('PEXPIRE', lock, digits(lease))
end

local reply, at, k, next_key = {}, 1, 1, 1
while at <= #requests do
  local keys, token, lease, lifetime
  keys, token, lease, lifetime, at = struct.unpack(REQUEST, requests, at)
  if keys > 0 then k, next_key = next_key, next_key + keys end
  reply[#reply + 1] = lifetime > 0 and acquire(KEYS[k], KEYS[k + 1], token, lease, lifetime)
    or set_lease(KEYS[k], token, lease)
end
return reply
