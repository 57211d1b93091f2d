-- Charges and corrects limits, atomically and on Redis's own clock. The script is this file, then
-- buckets.lua, tallies.lua as the body of `load_tallies`, and run.lua.
--
-- KEYS     the buckets, tallies and receipts
-- ARGV[1]  the actions, each an ACTION struct: an operation, a kind of state, and seven numbers
-- ARGV[2]  the requests, as bytes: how often to run it, its number of steps, then for each step the
--          index of a key and of an action. A request's charges are made together or not at all.
-- ARGV[3]  doubles: the id of the place, for each step on places in flight
-- Reply    doubles: the time, then for each step the backlog that it found. For a bucket that is two
--          numbers. For a tally it is one, and but for places the three times of `Timing` follow.
local ACTION = '<BBddddddd'
local TAKE, UNDO, LEAVE, RESET, DEBIT, REFUND, RAISE, RECEIPT, BAN = 1, 2, 3, 4, 5, 6, 7, 8, 9
-- The kinds below WINDOW are buckets.
local BACKDATED, WINDOW, CALENDAR, PLACES = 1, 2, 3, 4
-- Globals are slow to reach.
local call, try, pack, unpack_struct = redis.call, redis.pcall, struct.pack, struct.unpack
local KEYS, floor, type = KEYS, math.floor, type

local time = call('TIME')
local now = time[1] * 1000000 + time[2]
local stored = call('MGET', unpack(KEYS))

-- By key: its backlog, in microseconds for a bucket and in tokens for a tally; the action that last
-- opened it; and whether to write it.
local wholes, owners, dirty = {}, {}, {}

-- Turning a number into text is slow in Lua, so each is formatted once.
local formatted = {}
local function digits(number)
  local text = formatted[number] or string.format('%d', number)
  formatted[number] = text
  return text
end

-- Writes key `k`, to expire soon after `expiry`.
local function write(k, value, expiry)
  -- Rounded up, with a millisecond for the rounding of Redis's expiry clock.
  local seconds = floor((expiry - now + 1000) / 1000000) + 1
  call('SETEX', KEYS[k], formatted[seconds] or digits(seconds), value)
end

-- The keys to delete, which is done last and in one command.
local deleted = {}
local function delete(k)
  deleted[#deleted + 1] = KEYS[k]
end

