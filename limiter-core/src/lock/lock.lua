-- Acquires, renews and releases locks, for many requests as store/redis/client/shared_script.rs describes.
--
-- KEYS   the lock; to acquire it, also its fencing counter
-- ARGV   a REQUEST struct: the token, then the lease and the counter's lifetime in milliseconds. Without a
--        lifetime it sets the lease of a lock that the token holds, and a lease of 0 releases that.
-- Reply  the fencing number, or 1 for a lease that was set; 0 if the token does not hold the lock; FULL
local REQUEST, FULL = '<Bc32I4I4', -1
local call, unpack_struct, KEYS, requests = redis.call, struct.unpack, KEYS, ARGV[1]

-- By key, as several requests may have the same one.
local stored, values = {}, call('MGET', unpack(KEYS))
for k = 1, #KEYS do stored[KEYS[k]] = values[k] end

local time = call('TIME')
local now = time[1] * 1000000 + time[2]

-- Turning a number into text is slow in Lua, so each is formatted once.
local formatted = {}
local function digits(number)
  local text = formatted[number] or string.format('%d', number)
  formatted[number] = text
  return text
end

local function acquire(lock, counter, token, lease, lifetime)
  local holder = stored[lock]
  if holder and holder ~= token then return 0 end
  local fence = stored[counter] and tonumber(stored[counter])
  -- The same acquisition may come twice, and must then count once.
  if not (holder and fence) then
    -- Starting from the clock keeps the numbers rising even after the counter is lost.
    fence = fence and fence >= now and fence + 1 or now
    stored[counter] = digits(fence)
    -- A full server refuses only a script's first write, and must still carry out the releases.
    local failure = redis.pcall('SET', counter, stored[counter], 'PX', digits(lifetime)).err
    if failure and string.find(failure, 'OOM', 1, true) then return FULL end
    if failure then call('SET', counter, stored[counter], 'PX', digits(lifetime)) end
  end
  stored[lock] = token
  call('SET', lock, token, 'PX', digits(lease))
  return fence
end

-- The locks to delete, which is done last and in one command.
local released = {}

local function set_lease(lock, token, lease)
  if stored[lock] ~= token then return 0 end
  if lease > 0 then return call('PEXPIRE', lock, digits(lease)) end
  stored[lock], released[#released + 1] = false, lock
  return 1
end

local reply, at, k, next_key = {}, 1, 1, 1
while at <= #requests do
  local keys, token, lease, lifetime
  keys, token, lease, lifetime, at = unpack_struct(REQUEST, requests, at)
  if keys > 0 then k, next_key = next_key, next_key + keys end
  reply[#reply + 1] = lifetime > 0 and acquire(KEYS[k], KEYS[k + 1], token, lease, lifetime)
    or set_lease(KEYS[k], token, lease)
end
local freed = {}
for _, lock in ipairs(released) do
  if not stored[lock] then freed[#freed + 1] = lock end
end
if freed[1] then call('DEL', unpack(freed)) end
return reply
