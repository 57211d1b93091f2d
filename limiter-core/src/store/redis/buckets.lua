-- Charges and corrects buckets, atomically and on Redis's own clock. It mirrors
-- algorithms/bucket.rs, and buckets_tests.rs holds the two together.
--
-- Lua counts in doubles, so a time is a pair of exact integers: whole microseconds, and a part of
-- the next one in ticks.
--
-- KEYS     the buckets and receipts
-- ARGV[1]  the actions, each an ACTION struct: an operation and the quota that it works under
-- ARGV[2]  the requests, as bytes: how often to run it, its number of steps, then for each step the
--          index of a key and of an action. A request's charges are made together or not at all.
-- Reply    doubles: the time, then for each step the backlog that it found
local ACTION = '<BBddddddd'
-- A value: when it was written, the backlog then (microseconds and a fraction of one), and its
-- quota (microseconds per token and per whole bucket). A faster pace for the excess may follow.
local VALUE, VALUE_SIZE = '<I7I7ddd', 38
local TAKE, UNDO, LEAVE, RESET, DEBIT, REFUND, RAISE, RECEIPT = 1, 2, 3, 4, 5, 6, 7, 8
-- A receipt holds the serial number of the last request that ran with it, for this many seconds.
local RECEIPT_LIFETIME = '3600'
local MAX_BACKLOG = 4611686018427387
-- Globals are slow to reach.
local call, try, pack, unpack_struct = redis.call, redis.pcall, struct.pack, struct.unpack
local KEYS, floor, type = KEYS, math.floor, type

local time = call('TIME')
local now = time[1] * 1000000 + time[2]
local stored = call('MGET', unpack(KEYS))

local actions, at = {}, 1
while at <= #ARGV[1] do
  local op, backdate, ticks, interval, room, whole, part, bound, bound_part
  op, backdate, ticks, interval, room, whole, part, bound, bound_part, at =
    unpack_struct(ACTION, ARGV[1], at)
  actions[#actions + 1] = {
    op = op, backdate = backdate == 1, ticks = ticks, interval = interval, room = room,
    whole = whole, part = part, bound = bound, bound_part = bound_part,
    -- A key expires at the first multiple of this after it is full. Most writes then leave the
    -- expiry as it is, which halves their cost.
    grain = math.max(floor(math.min(16 * interval, room / 8)), 1000000),
  }
end

-- By key: its backlog, the action whose quota that is counted in, whether to write it, and when it
-- was to be full if its expiry may be kept.
local wholes, parts, owners, paces, dirty, was_full = {}, {}, {}, {}, {}, {}

-- Keeps the tokens spent when a key moves to the quota of `action`.
local function carry_over(backlog, interval, room, pace, action)
  local beyond = math.max(backlog - room, 0)
  local spent = ((backlog - beyond) / interval + beyond / pace) * action.interval
  pace = math.min(beyond > 0 and pace or interval, action.interval)
  if spent > action.room then
    spent = math.min(action.room + (spent - action.room) / action.interval * pace, MAX_BACKLOG)
  end
  return floor(spent), math.min(math.ceil(spent % 1 * action.ticks), action.ticks - 1), pace
end

-- Returns the backlog of key `k` now, under the quota of `action`. A receipt echoes its serial number.
local function open(k, action)
  if action.op == RECEIPT then return action.whole, 0 end
  local owner, value = owners[k], stored[k]
  local elapsed, whole, fraction, interval, room, pace = 0
  if owner then
    whole, fraction = wholes[k], parts[k] / owner.ticks
    interval, room, pace = owner.interval, owner.room, paces[k]
  elseif value and (#value == VALUE_SIZE or #value == VALUE_SIZE + 8) then
    local written
    written, whole, fraction, interval, room = unpack_struct(VALUE, value)
    if #value > VALUE_SIZE then pace = unpack_struct('<d', value, VALUE_SIZE + 1) end
    elapsed = now - written
    -- The clock stepped back. Restamping lets the bucket refill from now on.
    if elapsed < 0 then elapsed, dirty[k] = 0, true end
  end
  owners[k] = action
  -- Absent, full again, or not a value of ours.
  if not (whole and whole - elapsed + fraction > 0 and whole <= MAX_BACKLOG and fraction >= 0
      and fraction < 1 and interval > 0 and room > 0 and (not pace or pace > 0)) then
    return 0, 0
  end
  local part
  if interval == action.interval and room == action.room then
    whole, part = whole - elapsed, fraction > 0 and floor(fraction * action.ticks + 0.5) or 0
    if not (owner or pace or dirty[k]) then was_full[k] = now + whole end
  else
    -- Nobody knows when the quota changed. Backdating takes it to be just after the last write.
    local before = action.backdate and 0 or elapsed
    whole, part, pace = carry_over(whole - before + fraction, interval, room, pace or interval, action)
    whole, dirty[k], was_full[k] = whole - (elapsed - before), true, nil
    if whole < 0 then whole, part = 0, 0 end
  end
  if pace or paces[k] then
    local exceeds = whole + part / action.ticks > action.room
    paces[k] = pace and pace < action.interval and exceeds and pace or nil
  end
  return whole, part
end

local function add(k, whole, part, ticks)
  whole, part = wholes[k] + whole, parts[k] + part
  if part >= ticks then
    whole, part = whole + 1, part - ticks
  elseif part < 0 then
    whole, part = whole - 1, part + ticks
  end
  if whole < 0 then
    whole, part = 0, 0
  elseif whole >= MAX_BACKLOG then
    whole, part = MAX_BACKLOG, 0
  end
  wholes[k], parts[k], dirty[k] = whole, part, true
end

local function correct(k, action)
  local op, whole, part, left = action.op, action.whole, action.part, action.bound - now
  if op == UNDO then
    if left < whole or (left == whole and action.bound_part < part) then
      whole, part = left, action.bound_part
    end
    if whole >= 0 then add(k, -whole, -part, action.ticks) end
  elseif op == LEAVE then
    if left == wholes[k] and action.bound_part == parts[k] then add(k, -whole, -part, action.ticks) end
  elseif op == DEBIT then
    add(k, whole, part, action.ticks)
  elseif op == REFUND then
    add(k, -whole, -part, action.ticks)
  elseif op == RESET then
    wholes[k], parts[k], dirty[k] = 0, 0, true
  elseif op == RAISE then
    if whole > wholes[k] then wholes[k], parts[k], dirty[k] = whole, part, true end
  elseif op == RECEIPT then
    -- It is written before any bucket, so a server that refuses writes applies nothing.
    stored[k] = string.format('%.0f', whole)
    call('SETEX', KEYS[k], RECEIPT_LIFETIME, stored[k])
  end
end

local function tolerates(k, action)
  if action.op == RECEIPT then return action.whole > (tonumber(stored[k]) or 0) end
  local over = wholes[k] - action.bound
  return action.op ~= TAKE or over < 0 or (over == 0 and parts[k] <= action.bound_part)
end

local requests, found, count = { string.byte(ARGV[2], 1, -1) }, { now }, 1
at = 1
while requests[at] do
  local times, first, last = requests[at], at + 2, at + 2 * requests[at + 1]
  at = last + 2
  local fits = true
  for step = first, last, 2 do
    local k, action = requests[step], actions[requests[step + 1]]
    local whole, part = open(k, action)
    wholes[k], parts[k] = whole, part
    found[count + 1], found[count + 2], count = whole, part, count + 2
    if whole >= action.bound then fits = fits and tolerates(k, action) end
  end
  while fits and times > 0 do
    times = times - 1
    for step = first, last, 2 do
      local k, action = requests[step], actions[requests[step + 1]]
      if action.op == TAKE then
        add(k, action.whole, action.part, action.ticks)
      else
        correct(k, action)
      end
      if times > 0 then fits = fits and tolerates(k, action) end
    end
  end
end

-- Turning a number into text is slow in Lua, so each lifetime is formatted once.
local lifetimes = {}
for k = 1, #KEYS do
  if dirty[k] then
    local whole, part, action = wholes[k], parts[k], owners[k]
    if whole + part == 0 then
      call('DEL', KEYS[k])
    else
      local value = pack(VALUE, now, whole, part / action.ticks, action.interval, action.room)
      local full, grain, before = now + whole, action.grain, was_full[k]
      local expiry = full - full % grain + grain
      -- If this fails, so will SETEX, unless it is only the ACL that lacks SETRANGE.
      local kept = before and before < expiry and before >= expiry - grain
        and type(try('SETRANGE', KEYS[k], '0', value)) == 'number'
      if not kept then
        if paces[k] then value = value .. pack('<d', paces[k]) end
        -- Rounded up, with a millisecond for the rounding of Redis's expiry clock.
        local seconds = floor((expiry - now + 1000) / 1000000) + 1
        lifetimes[seconds] = lifetimes[seconds] or string.format('%d', seconds)
        call('SETEX', KEYS[k], lifetimes[seconds], value)
      end
    end
  end
end

return pack('<' .. string.rep('d', count), unpack(found))
